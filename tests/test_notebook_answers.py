"""What the notebooks' functions say, without a kernel."""

import re

import pytest

import kvforensics
from kvforensics import notebook
from kvforensics.cli.main import main
from kvforensics.notebook import output
from tests.support import ROOT, Page

pytestmark = pytest.mark.slow

CAPTURES = ROOT / "captures"


@pytest.fixture
def case_of(tmp_path):
    def case_of(name, log=None, **settings):
        assert main(["lab", str(CAPTURES / name), "--case", str(tmp_path / "case"), "--no-start"]) == 0
        if log:
            (tmp_path / "log.csv").write_text(log)
        return kvforensics.open_case(tmp_path / "case", log=log and tmp_path / "log.csv", **settings)

    return case_of


@pytest.fixture
def said(monkeypatch):
    """The words of an output's sentences and short tables, in order."""

    def said(shown):
        texts = []
        monkeypatch.setattr(output, "_display", texts.append)
        for part in shown.parts:
            if isinstance(part, output.Table):
                part._ipython_display_()
            elif isinstance(part, output.Text):
                texts.append(part)
        return " ".join(Page(re.sub("</t[dh]>|</p>", " ", "".join(text.html for text in texts))).text.split())

    return said


def test_no_table_clears_a_request_whose_other_side_is_missing(case_of, said):
    case = case_of("incident-0.5.19/prefill")
    requests = said(notebook.requests(case))
    assert "acme-1 acme partly verified not known" in requests
    assert "clean" not in requests
    assert "acme possibly exposed 1 not known not known" in said(notebook.tenants(case, picture=False))


def test_the_tables_name_the_victim_the_cleared_and_the_wrong_read(case_of, said):
    case = case_of("demo-leak")
    requests = said(notebook.requests(case))
    assert re.search("beta-1 beta leak no .* acme-1 acme clean yes .* cedar-1 cedar clean no", requests)
    assert re.findall(r"WRONG \(F1\) \S+ \S+ \S+ (\w+ \S+)", said(notebook.slot(case))) == ["read beta-1"]


def test_lineage_draws_the_slots_that_were_read_and_names_the_reader(case_of):
    capture = case_of("demo-leak").capture
    [reader] = kvforensics.plot_lineage(capture, "beta-1").axes
    assert {text.get_text() for text in reader.texts} == {"acme-1", "beta-1"}
    [victim] = kvforensics.plot_lineage(capture, "acme-1").axes
    assert victim.get_title("left").endswith("read by beta-1 (beta)")
    [mark] = [each for each in victim.collections if each.get_gid() == "wrong"]
    assert mark.get_paths()[0].get_extents().intervalx.tolist() == [0, 32]


def test_an_id_that_only_the_log_has_is_no_typo(case_of):
    capture = case_of("demo-leak", "request_id,tenant\nbeta-1,beta\nbeta-2,beta\n").capture
    assert "It is not ruled out" in repr(capture.explain("beta-2"))
    assert "nearest" not in repr(capture.explain("beta-2"))
    assert "nearest" in repr(capture.explain("beta-3"))


def test_another_owner_of_the_exposed_request_is_named_by_the_answer_and_the_letters(case_of, said):
    case = case_of("demo-leak", "request_id,tenant\nacme-1,zeta\nacme-2,acme\n")
    warning = "The capture's 'acme' is 'acme', 'zeta' in the log"
    assert warning in repr(notebook.tenants(case, picture=False).parts[1])
    assert warning in said(notebook.letters(case))


def test_a_later_capture_is_named_while_it_is_kept_and_can_be_dropped(case_of, said):
    folder = case_of("demo-leak", after=CAPTURES / "demo-clean").folder
    assert "demo-clean" in repr(notebook.fix(kvforensics.open_case(folder)).parts[1])
    kvforensics.open_case(folder, after="")
    assert said(notebook.fix(kvforensics.open_case(folder))).startswith("NOT KNOWN")


def test_a_comparison_in_the_wrong_order_says_so_first():
    headline = repr(kvforensics.compare(CAPTURES / "incident-0.5.22", CAPTURES / "incident-0.5.19")).splitlines()[0]
    assert headline.startswith("REGRESSED  AFTER was recorded first")


def test_a_manager_reads_whom_the_log_does_not_rule_out(case_of):
    case = case_of(
        "demo-leak", "request_id,tenant,time\nbeta-1,beta,2026-12-25T09:18:49Z\nr,elm,2026-12-20T09:00:07Z\n"
    )
    notebook.postmortem(case)
    assert "the gateway's log does not rule out elm" in Page((case.folder / "postmortem.html").read_text()).text
