"""A random history with leaks, recorded on two ranks over several runs and segments. The truth is the generator's."""

import random
import time
from dataclasses import dataclass

from kvforensics.collector.sources.ingest import SourceIngest
from tests.collector.flight import ROTATE, Flight
from tests.scenes import arrive, end, on, pool, read, write

SYSTEM = [1, 2]
LENGTH = 8
PLACES = 5
RUNS, SEGMENTS, REQUESTS = 3, 4, 5


@dataclass
class Request:
    name: str
    tenant: str
    document: int
    arrived: float


@dataclass
class Leak:
    reader: Request
    victims: list[Request]
    first: float
    last: float


def rank(folder, server, number):
    flight = Flight(folder, keep=64 << 20)
    flight.source.close()
    flight.source = SourceIngest(
        flight.pipeline.ingest, {"engine": "test", "server": server, "rank": number, "ranks": 2}
    )
    return flight.feed([pool(slots=LENGTH * PLACES, page=1)])


class History:
    def __init__(self, folder, seed, nameless=0.0):
        self.folders = [folder / "rank-0", folder / "rank-1"]
        self.requests, self.leaks = [], []
        self._chance = random.Random(seed)
        self._forgets, self._nameless = random.Random(seed), nameless
        for run in range(RUNS):
            self._run(run)

    def _run(self, run):
        self._ranks = [rank(folder, f"server-{run}", number) for number, folder in enumerate(self.folders)]
        self._content, self._sent = {}, []
        first_leak = len(self.leaks)
        for segment in range(SEGMENTS):
            for _ in range(REQUESTS):
                self._serve(run, segment)
            if segment < SEGMENTS - 1:
                self._feed([ROTATE])
        for each in self._ranks:
            each.close()
        for leak in self.leaks[first_leak:]:
            [writer] = leak.victims
            senders = [each for each in self._sent if each.document == writer.document]
            # What the reader's tenant sends after the read, it may have learnt from it.
            senders = [each for each in senders if each.tenant != leak.reader.tenant or each.arrived < leak.first]
            tenants = {each.tenant for each in senders}
            is_common = len(tenants) > 1 and leak.reader.tenant in tenants
            leak.victims = [] if is_common else senders

    def _feed(self, events, ranks=(0, 1)):
        for number in ranks:
            self._ranks[number].feed(events)

    def _serve(self, run, segment):
        chance, name = self._chance, f"q{len(self.requests)}"
        # Regular tenants, and some that come for a short while.
        tenant = chance.choice(["regular-1", "regular-2", f"of-run-{run}", f"of-{run}-{segment}", f"of-{name}"])
        document = chance.choice(self._sent).document if self._sent and chance.random() < 0.2 else len(self.requests)
        request = Request(name, tenant, document, time.time())
        self.requests.append(request)
        self._sent.append(request)
        tokens = [*SYSTEM, *[100 + document] * (LENGTH - len(SYSTEM))]
        place = chance.randrange(PLACES)
        own = place * LENGTH, (place + 1) * LENGTH
        recorded_tenant = None if self._forgets.random() < self._nameless else tenant
        self._feed(
            [arrive(name, tokens, recorded_tenant), on("alloc", name, *own), write(name, *own), read(name, *own)]
        )
        self._content[place] = request
        others = [each for each, writer in self._content.items() if writer.document != document]
        if others and chance.random() < 0.07:
            other, first = chance.choice(others), time.time()
            self._feed([read(name, other * LENGTH, (other + 1) * LENGTH)], chance.choice([(0,), (1,), (0, 1)]))
            self.leaks.append(Leak(request, [self._content[other]], first, time.time()))
        self._feed([on("release", name, *own), end(name)])
        time.sleep(0.003)  # letters give times to the millisecond
