"""Whether a collector records, and its answers to the commands that ask or change that."""

import contextlib
import os
import secrets
from dataclasses import replace

from kvforensics.collector.control import Message
from kvforensics.collector.probes.connection import ProbeConnection
from kvforensics.collector.probes.server import ProbeServer
from kvforensics.collector.sources.ingest import Ingest
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings


class RecordingSwitch:
    def __init__(self, settings: Settings, recorder: ProbeServer, standby: bool) -> None:
        self._settings, self._recorder, self._awaited = settings, recorder, standby
        # On standby, engines join this one for as long as a snapshot takes, and their events are dropped.
        self._scratch: ProbeServer | None = None
        self._photographer: int | None = None  # the caller who is taking a snapshot
        if standby:
            settings.publish()
        else:
            self._start()

    @property
    def service(self) -> ProbeServer:
        return self._scratch or self._recorder

    def _open(self, service: ProbeServer, settings: Settings) -> None:
        replace(settings, recording=secrets.token_hex(8)).publish()
        service.start()

    def _shut(self) -> None:
        # First, so that a probe which finds no socket does not warn.
        with contextlib.suppress(OSError):
            self._settings.publish()
        self.service.stop()
        self._scratch = None

    def _start(self) -> None:
        self._open(self._recorder, replace(self._settings, after_standby=self._awaited))
        self._awaited = False

    def answer(self, caller: int, message: Message) -> Message:
        command, was_recording = message["command"], self._recorder.recording
        if self._photographer not in (None, caller):
            raise BadInput("a snapshot is being taken; try again when that is done")
        try:
            if command == "start" and not was_recording:
                self._start()
            elif command == "stop" and was_recording:
                self._shut()
            elif command == "look":
                return self._look(caller)
            elif command == "tell":
                for peer in self.service.engines:
                    if peer.ingest and peer.ingest.number == message["engine"]:
                        peer.tell(message)
            elif command not in ("start", "stop"):
                raise LookupError
        except OSError as error:
            folder = os.path.dirname(self._settings.socket)
            raise BadInput(f"cannot write to {folder}: {error.strerror}; mend that and try again") from None
        return {"was_recording": was_recording}

    def _look(self, caller: int) -> Message:
        if not self.service.recording:
            settings = replace(self._settings, tensors="none", for_snapshot=True)
            ingest = Ingest(settings, lambda event: None, credential_names=self._recorder.credential_names)
            self._open(scratch := ProbeServer(settings.socket, ingest), settings)
            self._scratch = scratch
        self._photographer = caller
        return {"standby": self._scratch is not None, "engines": list(map(_with_requests, self.service.engines))}

    def left(self, caller: int) -> None:
        if caller == self._photographer:
            self._photographer = None
            if self._scratch:
                self._shut()


def _with_requests(peer: ProbeConnection) -> Message:
    assert peer.ingest is not None
    fields = ("name", "client_id", "tenant", "response", "aliases")
    requests = [
        {"number": number, **{key: each.info[key] for key in fields if key in each.info}}
        for number, each in peer.ingest.live.items()
    ]
    return {"number": peer.ingest.number, "info": peer.info, "requests": requests}
