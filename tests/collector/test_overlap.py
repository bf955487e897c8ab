"""Checking goes on during a rotation, and what comes meanwhile is in both segments."""

import os
import random
import signal
import time

import pytest

import kvforensics
from kvforensics.cli.main import main
from kvforensics.collector import pipeline
from tests.check.test_twin import history
from tests.collector.flight import FINISH_ROTATION, START_ROTATION, Flight, roomy, traffic
from tests.collector.test_rotation import KEEP, LEAK, leak, timeless
from tests.scenes import A_HAS_LEFT, B_ARRIVES, fingerprint, read
from tests.support import found

BEFORE = [roomy(), *A_HAS_LEFT[1:], *traffic(0, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
def test_overlapping_segments_read_as_if_there_were_one(tmp_path, seed, monkeypatch):
    monkeypatch.setattr("kvforensics.check.checkpoint._RECENT", 1000)
    events = history(seed)[0]
    rotated = list(events)
    places = sorted(random.Random(seed).sample(range(1, len(events)), 6), reverse=True)
    for place, marker in zip(places, [FINISH_ROTATION, START_ROTATION] * 3, strict=True):
        rotated.insert(place, marker)
    many = Flight(tmp_path / "many").feed(rotated)
    one = Flight(tmp_path / "one").feed(events)
    assert (len(many.close()), len(one.close())) == (4, 1)
    assert timeless(kvforensics.open(tmp_path / "many")) == timeless(kvforensics.open(tmp_path / "one"))
    assert set(many.alerts) >= set(one.alerts)


def test_a_leak_during_a_rotation_is_alerted_on_and_stored_at_once(tmp_path):
    flight = Flight(tmp_path).feed([*BEFORE, START_ROTATION, *leak()])
    assert flight.pipeline.is_rotating
    assert flight.alerts == [LEAK[:4]]
    assert found(kvforensics.open(tmp_path)) == [LEAK]
    assert len(flight.close()) == 1


@pytest.mark.slow
def test_either_segment_alone_has_that_leak_and_together_they_have_it_once(tmp_path):
    during = [*traffic(2, 4), B_ARRIVES, read("b", 0, 4)]
    flight = Flight(tmp_path, KEEP).feed([*BEFORE, START_ROTATION, *during, FINISH_ROTATION, read("b", 0, 4)])
    first, second = flight.close()
    assert flight.alerts == [LEAK[:4]]
    assert found(kvforensics.open(first)) == found(kvforensics.open(second)) == [LEAK]
    assert [finding["steps"] for finding in kvforensics.open(tmp_path).to_dict()["findings"]] == [2]
    first.unlink()
    second.unlink()
    assert [finding["steps"] for finding in kvforensics.open(tmp_path).to_dict()["findings"]] == [2]


@pytest.mark.slow
@pytest.mark.parametrize("gone", [[0], [1], [2], [0, 1, 2]])
def test_each_step_of_a_leak_counts_once_whichever_segments_are_gone(tmp_path, tmp_path_factory, capsys, gone):
    events = [*BEFORE, B_ARRIVES]
    markers = {3: [START_ROTATION], 5: [FINISH_ROTATION], 8: [START_ROTATION], 11: [FINISH_ROTATION]}
    for step in range(1, 15):
        events += [read("b", 0, 4) | {"step": step}, *markers.get(step, [])]
    files = Flight(tmp_path, KEEP).feed(events).close()
    for index in gone:
        files[index].unlink()
    [finding] = kvforensics.open(tmp_path).to_dict()["findings"]
    assert (finding["steps"], finding["first_read"]["step"], finding["last_read"]["step"]) == (14, 1, 14)
    redacted = tmp_path_factory.mktemp("export") / "redacted"
    assert main(["export", str(tmp_path), "--redact", "--whole", "-o", str(redacted)]) == 0
    assert kvforensics.open(redacted).findings.steps.tolist() == [14]
    main(["analyze", str(tmp_path)])
    assert "more rank" not in capsys.readouterr().out


def test_a_fingerprint_after_the_overlap_does_not_depend_on_one_in_it(tmp_path):
    same = fingerprint(0, "wxyz")
    Flight(tmp_path).feed([*BEFORE, START_ROTATION, same, FINISH_ROTATION, same]).close()
    assert kvforensics.open(tmp_path).verdict == "clean"


@pytest.mark.slow
def test_a_window_that_ends_in_the_overlap_leaves_out_what_followed(tmp_path):
    flight = Flight(tmp_path).feed([*BEFORE, START_ROTATION, *traffic(2, 4)])
    until = time.time()
    flight.feed([*leak(), FINISH_ROTATION, *traffic(4, 6)]).close()
    assert found(kvforensics.open(tmp_path, until=until)) == []
    assert found(kvforensics.open(tmp_path, since=until)) == [LEAK]


@pytest.mark.slow
def test_a_late_read_of_a_request_that_the_checkpoint_left_out_is_not_lost(tmp_path):
    events = [roomy(8), *traffic(0, 60, 8), START_ROTATION, read("q0", 72, 80), FINISH_ROTATION]
    flight = Flight(tmp_path).feed(events)
    _, second = flight.close()
    assert [each[2] for each in found(kvforensics.open(tmp_path))] == [each[2] for each in flight.alerts] == ["q0"]
    assert found(kvforensics.open(second)) == []  # its checkpoint was taken again, after that read


@pytest.mark.parametrize("fault", ["killed", "refused"])
def test_without_its_forked_process_a_rotation_still_ends(tmp_path, monkeypatch, fault):
    fork = os.fork

    def failing_fork():
        if fault == "refused":
            raise BlockingIOError
        return fork() or os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr(os, "fork", failing_fork)
    files = Flight(tmp_path).feed([*BEFORE, START_ROTATION, *traffic(2, 3), FINISH_ROTATION, *leak()]).close()
    assert (len(files), found(kvforensics.open(files[-1]))) == (2, [LEAK])


def test_an_overlap_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(pipeline, "_MAX_OVERLAP_BYTES", 5000)
    flight = Flight(tmp_path).feed([*BEFORE, START_ROTATION, *traffic(2, 3)])
    assert flight.pipeline.is_rotating
    assert not flight.feed(traffic(3, 6)).pipeline.is_rotating
    assert len(flight.close()) == 2


def test_a_checkpoint_that_is_half_written_is_not_read(tmp_path):
    flight = Flight(tmp_path).feed([*BEFORE, START_ROTATION, *leak()])
    while flight.pipeline.storage().rotations == 0:
        flight.pipeline.upkeep()
    flight.pipeline.upkeep()
    assert [path.name for path in tmp_path.glob("segment-000002*")] == ["segment-000002.h5.partial"]
    assert found(kvforensics.open(tmp_path)) == [LEAK]
    flight.close()
