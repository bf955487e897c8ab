"""Less evidence never contains more: what the whole capture calls delivered, no part of it calls contained."""

import itertools
import random
import time
from types import SimpleNamespace

import pytest

import kvforensics
from tests.analysis.delivery.rig import GuardedFlight, output
from tests.collector.flight import ROTATE
from tests.scenes import arrive, end, on, pool, prefill, read, write

LENGTH = 4
# Whether the reader's output stayed away from every client, by what follows its wrong read.
FATES = {"stopped": True, "unanswered": False, "late on one rank": False, "overturned": False, "spread": False}


def _incident(number, fate):
    """For each step, the events of rank 0 and of rank 1. Each incident has slots of its own."""
    victim, reader, heir = (f"{role}-{number}" for role in ("victim", "reader", "heir"))
    theirs = 4 * LENGTH * number
    own = theirs + LENGTH
    tokens = [1000 + number] * LENGTH
    stop = output(reader, contained=True)
    too_late = output(reader, contained=False)

    def both(*events):
        return events, events

    yield both(*prefill(victim, [number] * LENGTH, theirs, victim), on("release", victim, theirs, own), end(victim))
    wrong_read = read(reader, theirs, theirs + 1, step=number + 1)
    computes = on("alloc", reader, own, own + LENGTH), write(reader, own, own + LENGTH, step=number + 1)
    yield both(arrive(reader, tokens, "readers"), *computes, wrong_read)
    yield [stop], {"unanswered": [], "late on one rank": [too_late]}.get(fate, [stop])
    yield both(on("release", reader, own, own + LENGTH), end(reader, "aborted"))
    if fate == "overturned":
        yield [too_late], []
    if fate == "spread":
        yield both(
            arrive(heir, tokens, "readers"),
            on("share", heir, own, own + LENGTH),
            read(heir, own, own + LENGTH),
            end(heir),
        )
    yield both(*prefill(f"next-{number}", [2000 + number] * LENGTH, own, "readers"), end(f"next-{number}"))


def _history(folder, chance):
    fates = chance.sample([*FATES, "stopped"], len(FATES) + 1)
    ranks = [GuardedFlight(folder / str(rank), 64 << 20, b"k" * 32, server="s", rank=rank, ranks=2) for rank in (0, 1)]
    times = []
    for flight in ranks:
        flight.feed([pool(slots=4 * LENGTH * len(fates), page=1)])
    for step in itertools.chain.from_iterable(itertools.starmap(_incident, enumerate(fates))):
        rotation = [ROTATE] if chance.random() < 0.15 else []
        for flight, events in zip(ranks, step, strict=True):
            flight.feed([*events, *rotation])
        times.append(time.time())
    for flight in ranks:
        flight.close()
    contained = {f"reader-{number}" for number, fate in enumerate(fates) if FATES[fate]}
    return SimpleNamespace(folders=[flight.folder for flight in ranks], times=times, contained=contained)


def _parts(history, chance):
    segments = [sorted(folder.glob("*.h5")) for folder in history.folders]
    findings = [file for folder in history.folders for file in folder.glob("*.findings")]
    yield from (kvforensics.open(folder, trace=False) for folder in history.folders)
    yield kvforensics.open(*findings, trace=False)
    for index in range(len(segments[0])):
        lost = [segments[rank][index] for rank in chance.choice([(0,), (1,), (0, 1)])]
        rest = [file for files in segments for file in files if file not in lost]
        yield kvforensics.open(*rest, *chance.choice([findings, []]), trace=False)
    for _ in range(4):
        since, until = sorted(chance.sample(history.times, 2))
        yield kvforensics.open(*history.folders, since=since, until=chance.choice([until, None]), trace=False)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_no_part_of_a_capture_contains_what_was_delivered(tmp_path, seed):
    chance = random.Random(seed)
    history = _history(tmp_path, chance)
    whole = kvforensics.open(*history.folders, trace=False)
    assert set(whole.findings.query("contained").reader) == history.contained
    cleared = {name.replace("reader", "victim") for name in history.contained}
    assert set(whole.tenants.query("status == 'contained'").tenant) == cleared
    contained_in_parts = 0
    for part in _parts(history, chance):
        contained = set(part.findings.query("contained").reader) if len(part.findings) else set()
        assert contained <= history.contained
        if contained:
            assert set(part.tenants.query("status == 'contained'").tenant) <= cleared
        contained_in_parts += len(contained)
    assert contained_in_parts, "a doubt has bounds"
