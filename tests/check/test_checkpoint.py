"""A checker that starts again from its checkpoint finds what one that never stopped finds."""

import random
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

import kvforensics
from kvforensics.check import checkpoint
from kvforensics.check.checker import Checker
from kvforensics.check.past import EVENT_ROW
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events import carried
from kvforensics.events.model import Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from tests.check.test_twin import TWINS_HAZARDS, batched, history
from tests.check.twin import listed
from tests.support import KEPT, ROOT, kept


class Restarting:
    def __init__(self):
        self.findings = defaultdict(set)
        self.unverified = defaultdict(set)
        self.hazards = set()
        self.checker = Checker()
        self.moments = []
        self.ingest = Ingest(Settings(), self.store)

    def store(self, event):
        self.moments.append((event.kind, event.request, event.at, event.ref, event.step, event.time))
        self.checker.feed(replace(event, seq=len(self.moments)))

    def harvest(self):
        results = self.checker.results()
        names = {0: None} | {number: request.info["name"] for number, request in results.requests.items()}
        for (kind, cause, pool, reader, writer), finding in results.findings.items():
            self.findings[kind, cause, results.pools[pool].info["name"], names[reader], names[writer]] |= set(
                listed(finding.positions)
            )
        for number, request in results.requests.items():
            if len(request.unverified):
                self.unverified[names[number]] |= set(listed(request.unverified))
        self.hazards |= {
            (k, results.pools[pool].info["name"], names[who])
            for k, pool, who, _ in results.hazards
            if k in TWINS_HAZARDS
        }
        return self.findings, self.unverified, self.hazards

    def restart(self):
        self.harvest()
        events, former = checkpoint.take(self.checker.state, np.array(self.moments, EVENT_ROW), 1.0)
        self.ingest.renumber(former.tolist())
        self.checker = Checker()
        self.moments = []
        for event in events:
            self.store(event)
        return former


def with_restarts(events, chance, rate):
    restarting = Restarting()
    vocabulary = PublicEventParser()
    source = SourceIngest(restarting.ingest, {})
    for event in events:
        for each in batched(event) if event["event"] == "decode" else vocabulary.translate(event):
            source.feed(each)
        if chance.random() < rate:
            restarting.restart()
    return restarting.harvest()


@pytest.fixture
def nobody_is_forgotten(monkeypatch):
    monkeypatch.setattr(checkpoint, "_RECENT", 1000)


@pytest.mark.slow
@pytest.mark.usefixtures("nobody_is_forgotten")
@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 192, 12))])
def test_it_agrees_with_the_twin_wherever_it_restarts(first):
    for seed in range(first, first + 12):
        events, expected = history(seed)
        assert with_restarts(events, random.Random(seed), 0.04) == expected, f"seed {seed}"


@pytest.mark.slow
def test_forgetting_ended_requests_accuses_nobody_anew(monkeypatch):
    monkeypatch.setattr(checkpoint, "_RECENT", 0)
    for seed in range(0, 160, 4):
        events, (expected, _, _) = history(seed)
        wrong = defaultdict(set)
        for (_, _, pool, reader, _), positions in expected.items():
            wrong[pool, reader] |= positions
        for (_, _, pool, reader, _), positions in with_restarts(events, random.Random(seed), 0.04)[0].items():
            assert positions <= wrong[pool, reader], f"seed {seed}"


def replayed(stream, every):
    restarting = Restarting()
    numbers = np.zeros(stream.length + 1, np.int64)
    for event in stream.events():
        if event.kind == Kind.REQUEST:
            numbers[event.request] = len(restarting.checker.state.results.requests) + 1
        carried.renumber(event, numbers)
        restarting.store(event)
        if event.seq % every == 0:
            anew = np.zeros_like(numbers)
            former = restarting.restart()
            anew[former] = np.arange(len(former)) + 1
            numbers = anew[numbers]
    return restarting.harvest()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*KEPT, "version-1.h5", "version-2.h5", "version-3-[pd]*"])
def test_real_engines_captures_give_the_same_wherever_it_restarts(name):
    capture = kept(name) if name in KEPT else kvforensics.open(*(ROOT / "tests/store/formats").glob(name))
    for stream in (checked.stored for checked in capture.analysis.streams):
        assert replayed(stream, every=stream.length // 100 + 1) == replayed(stream, every=stream.length + 1)


@pytest.mark.parametrize("name", carried.COLUMNS)
def test_a_column_comes_back_as_it_was(name):
    chance = np.random.default_rng(0)
    values = chance.integers(-1, 4, 300).repeat(chance.integers(1, 4, 300)).astype(np.int32)
    if name in carried.DIGEST_COLUMNS:
        values = values.astype(np.uint64)
    assert carried.column_values(carried.column_event(name, values)).tolist() == values.tolist()
