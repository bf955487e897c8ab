"""One run of a collector, from taking its folders to closing the capture."""

import os
import select
import sys
import time
from dataclasses import replace
from pathlib import Path

from kvforensics.collector import devices, premises
from kvforensics.collector.digests import Digests
from kvforensics.collector.ledger import Ledger
from kvforensics.collector.live import Live, Status
from kvforensics.collector.plan import Plan
from kvforensics.collector.service import Service

_POLL_SECONDS = 0.01


class Run:
    def __init__(self, plan: Plan) -> None:
        folder, digests = Path(plan.folder), Digests(key := plan.key())
        self._live: Live | None = None
        premises.lock(folder, "choose another folder")
        premises.hold_private(Path(plan.settings.socket).parent)
        self.settings = replace(plan.settings, seed=digests.seed)
        self.settings.publish()
        info = {**plan.info, "devices": devices.describe()}
        self._ledger = Ledger(folder, self.settings, digests, info, plan.keep, self._warn)
        self._live = Live(plan.live, self._ledger, key, digests.key_id)
        self._ledger.observers.append(self._live)
        self._service = Service(self.settings, self._ledger, self._live.holds)
        self._service.start()

    def _warn(self, kind: str, sentence: str) -> None:
        if self._live:
            self._live.warn(kind, sentence)
        else:
            print(f"kvforensics: {sentence}", file=sys.stderr)

    def _status(self) -> Status:
        service = self._service
        return Status(service.recording, service.engines, service.backlog, service.lag())

    def serve(self, ending: int, grace: float, why: str) -> None:
        """Until a byte comes on `ending` and the engines have gone, for `grace` seconds at most or until a second byte.

        If that pipe just closes, outlast the engines. `why` is said of one that is left running.
        """
        assert self._live is not None
        deadline, orphaned = float("inf"), False
        while time.monotonic() < deadline:
            told = deadline < float("inf")
            busy = self._service.turn()
            self._ledger.upkeep()
            self._live.poll(self._status())
            if (told or orphaned) and not self._service.peers:
                break
            if select.select([] if orphaned else [ending], [], [], 0 if busy else _POLL_SECONDS)[0]:
                if os.read(ending, 1):
                    deadline = time.monotonic() + grace * (not told)
                else:
                    orphaned = True
        self._service.stop(why)
        self._ledger.close()
        self._live.close()
