"""Switches a collector between recording and standby, and serves the control commands of a snapshot."""

import contextlib
import os
import secrets
from dataclasses import replace

from kvforensics.collector.control import Message
from kvforensics.collector.probes.server import ProbeServer
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.collector.sources.labels import label_fields
from kvforensics.errors import BadInput
from kvforensics.events.settings import Settings


class RecordingSwitch:
    def __init__(self, settings: Settings, server: ProbeServer, standby: bool) -> None:
        self._settings = settings
        self._server = server
        self._on_first_standby = standby  # nothing has been recorded yet
        # For a snapshot on standby, engines connect to this server, which discards their events.
        self._snapshot_server: ProbeServer | None = None
        self._snapshot_client: int | None = None
        if standby:
            settings.publish()
        else:
            self._start()

    @property
    def active_server(self) -> ProbeServer:
        return self._snapshot_server or self._server

    def _start(self) -> None:
        _open(self._server, replace(self._settings, after_standby=self._on_first_standby))
        self._on_first_standby = False

    def _stop(self) -> None:
        # Announce standby first, so that a probe which finds no socket does not warn.
        with contextlib.suppress(OSError):
            self._settings.publish()
        self.active_server.stop()
        self._snapshot_server = None

    def handle_command(self, client: int, message: Message) -> Message:
        """A snapshot sends `look` to list the engines and their requests, and `tell` to pass a message to an engine."""
        command = message["command"]
        was_recording = self._server.recording
        if self._snapshot_client not in (None, client):
            raise BadInput("a snapshot is being taken; try again when that is done")
        try:
            if command == "start" and not was_recording:
                self._start()
            elif command == "stop" and was_recording:
                self._stop()
            elif command == "look":
                return self._list_engines(client)
            elif command == "tell":
                for probe in self.active_server.engines:
                    if probe.ingest and probe.ingest.number == message["engine"]:
                        probe.send(message)
            elif command not in ("start", "stop"):
                raise LookupError
        except OSError as error:
            folder = os.path.dirname(self._settings.socket)
            raise BadInput(f"cannot write to {folder}: {error.strerror}; mend that and try again") from None
        return {"was_recording": was_recording}

    def _list_engines(self, client: int) -> Message:
        if not self.active_server.recording:
            settings = replace(self._settings, tensors="none", for_snapshot=True)
            ingest = Ingest(settings, lambda event: None, credential_names=self._server.ingest.credential_names)
            server = ProbeServer(settings.socket, ingest)
            _open(server, settings)
            self._snapshot_server = server
        self._snapshot_client = client
        engines = [
            {"number": probe.ingest.number, "info": probe.info, "requests": _requests_in_flight(probe.ingest)}
            for probe in self.active_server.engines
            if probe.ingest
        ]
        return {"standby": self._snapshot_server is not None, "engines": engines}

    def on_disconnect(self, client: int) -> None:
        if client == self._snapshot_client:
            self._snapshot_client = None
            if self._snapshot_server:
                self._stop()


def _open(server: ProbeServer, settings: Settings) -> None:
    replace(settings, recording=secrets.token_hex(8)).publish()
    server.start()


def _requests_in_flight(source: SourceIngest) -> list[Message]:
    return [
        {"number": number, "name": request.info["name"], **label_fields(request.info)}
        for number, request in source.in_flight.items()
    ]
