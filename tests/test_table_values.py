"""In a notebook, one answer's cells and columns are the next question's arguments."""

import numpy as np
import pandas as pd
import pytest

import kvforensics
from tests.support import kept


@pytest.fixture(scope="module")
def capture():
    return kept("incident-0.5.19")


@pytest.mark.slow
def test_an_index_names_the_findings_to_export(capture, tmp_path):
    copy = kvforensics.open(kvforensics.export_redacted(capture, tmp_path / "all", capture.findings.index))
    assert copy.findings.cause.tolist() == capture.findings.cause.tolist()
    with pytest.raises(kvforensics.BadInput, match="is empty"):
        kvforensics.export_redacted(capture, tmp_path / "none", capture.findings.index[:0])


def test_columns_and_arrays_choose_a_timelines_view(capture):
    pools = pd.concat([capture.findings.pool] * 5)
    [panel] = kvforensics.timeline(capture, pools, np.array([8, 50]), times=pd.Series([1.0, 2.0])).panels
    assert (panel.pool.name, panel.axes.get_ylim(), panel.axes.get_xlim()) == (pools.iloc[0], (8, 50), (1, 2))


def test_a_requests_number_is_explained_as_its_id_is(capture):
    number = capture.requests.query("verdict == 'leak'").index[0]
    assert capture.explain(number).to_dict() == capture.explain("beta-1").to_dict()
    with pytest.raises(kvforensics.BadInput, match="no request 999"):
        capture.explain(999)
