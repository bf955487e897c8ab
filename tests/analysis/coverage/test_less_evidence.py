"""Less evidence never clears more: whoever a leak harmed is not cleared for a span of time that holds it."""

import random
import re
import shutil
from datetime import datetime

import pytest

import kvforensics
from kvforensics.cli.main import main
from tests.analysis.coverage.rig import RUNS, SEGMENTS, History


def copied(history, target, without=()):
    """With no manifest and no findings files, nothing but the segments themselves tells what is missing."""
    folders = [shutil.copytree(each, target / each.name) for each in history.folders]
    for rank, number in without:
        (folders[rank] / f"segment-{number:06}.h5").unlink()
    for folder in folders:
        for file in [*folder.glob("*.findings"), folder / "MANIFEST.sha256", folder / "PINNED"]:
            file.unlink()
    return folders


def a_window(history, chance):
    first, last = sorted(chance.sample(history.requests, 2), key=lambda each: each.arrived)
    return {"since": first.arrived, "until": last.arrived + 0.002}


def exported(history, chance, target):
    options = [f"--{name}={time}" for name, time in a_window(history, chance).items()]
    for folder in history.folders:
        assert main(["export", str(folder), "-o", str(target / folder.name), *options]) == 0
    return kvforensics.open(*target.iterdir(), trace=False)


def narrowed(history, chance, target):
    return kvforensics.open(*history.folders, trace=False, **a_window(history, chance))


def without_a_segment(history, chance, target):
    number = chance.randrange(RUNS * SEGMENTS) + 1
    ranks = chance.choice([(0,), (1,), (0, 1)])
    return kvforensics.open(*copied(history, target, [(rank, number) for rank in ranks]), trace=False)


def without_a_run(history, chance, target):
    first = chance.randrange(RUNS) * SEGMENTS + 1
    ranks = chance.choice([(0,), (0, 1)])
    without = [(rank, first + offset) for rank in ranks for offset in range(SEGMENTS)]
    return kvforensics.open(*copied(history, target, without), trace=False)


def without_a_rank(history, chance, target):
    return kvforensics.open(chance.choice(history.folders), trace=False)


def holds(spans, leak):
    """By its first and last moment alone, as a reader of a letter would take it."""
    return not spans or (spans[0][0] <= leak.first and leak.last <= spans[-1][1])


def letter_spans(capture, tenant, path):
    kvforensics.export_tenant(capture, tenant, path)
    text = path.read_text()
    assert "**Ruled out**" in text
    times = re.findall(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d+", text.split("|")[0])
    seconds = [datetime.fromisoformat(f"{each}+00:00").timestamp() for each in times]
    return [[min(seconds), max(seconds)]]


def check(history, capture, folder):
    """Returns how many tenants were ruled out."""
    table = capture.tenants.dropna(subset="tenant").set_index("tenant")
    ruled_out = table[table.status == "ruled out"]
    victims = {victim.tenant for leak in history.leaks for victim in leak.victims}
    assert set(capture.findings.reader) <= {leak.reader.name for leak in history.leaks}
    for leak in history.leaks:
        if capture.verdict == "clean":
            assert not any(holds(spans, leak) for spans in capture.coverage.observed)
        assert "clean" not in capture.explain(leak.reader.name).outcomes
        assert "clean" not in set(capture.requests.verdict[capture.requests.request == leak.reader.name])
        for victim in leak.victims:
            answer = capture.explain(victim.name).to_dict()
            assert answer["outcomes"] != ["clean"] or not holds(answer["observed"], leak), (victim, leak)
            if victim.tenant in ruled_out.index:
                spans = ruled_out.observed[victim.tenant]
                if victim.arrived < spans[-1][1]:
                    assert not holds(spans, leak), (victim, leak)
                    assert not holds(letter_spans(capture, victim.tenant, folder / "letter.md"), leak)
    rows = [f"{each.name},{each.tenant},{each.arrived},{each.arrived + 1}" for each in history.requests]
    (folder / "log.csv").write_text("\n".join(["request,tenant,time,ended", *rows]))
    scope = kvforensics.scope(folder / "log.csv", capture, where="true")
    assert {leak.reader.name for leak in history.leaks} <= {*scope.proved.reader, *scope.estimated_responses.request}
    return victims, table, len(ruled_out)


SEEDS = [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))]


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_who_was_harmed_is_cleared_by_a_part_of_the_capture(tmp_path, seed):
    history, chance = History(tmp_path / "whole", seed), random.Random(seed)
    whole = kvforensics.open(*history.folders, trace=False)
    victims, table, _ = check(history, whole, tmp_path)
    assert victims and set(table.index[table.status == "exposed"]) == victims
    assert set(table.status) == {"exposed", "ruled out"}
    cleared = 0
    for index, reduced in enumerate([exported, narrowed, without_a_segment, without_a_run] * 2 + [without_a_rank]):
        capture = reduced(history, chance, tmp_path / f"part-{index}")
        cleared += check(history, capture, tmp_path)[2]
        if set(capture.analysis.files).isdisjoint(whole.analysis.files):
            assert kvforensics.compare(whole, capture).outcome != "fixed" or capture.verdict == "clean"
    assert cleared, "a doubt has bounds"


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_nor_by_one_that_lacks_some_tenants_names(tmp_path, seed):
    history, chance = History(tmp_path / "whole", seed, nameless=0.2), random.Random(seed)
    check(history, kvforensics.open(*history.folders, trace=False), tmp_path)
    for index, reduced in enumerate([narrowed, without_a_segment]):
        check(history, reduced(history, chance, tmp_path / f"part-{index}"), tmp_path)
