"""The collector process, as `launch.Collector` starts it: FOLDER SETTINGS INFO KEY_FILE."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path
from typing import NoReturn

from kvforensics.collector import devices, keys
from kvforensics.collector.digests import Digests
from kvforensics.collector.service import Service
from kvforensics.events.settings import Settings
from kvforensics.store import manifest
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter


def main(folder: str, settings_text: str, info: str, key_file: str) -> NoReturn:
    # A supervisor that stops a whole container signals us too, while the engine still has events to hand over.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    settings, status = Settings.loads(settings_text), 0
    try:
        digests = Digests(keys.load(Path(key_file)) if key_file else None)
        writer = SegmentWriter(Path(folder) / FIRST_SEGMENT)
        service = Service(settings, writer, digests)
        service.ingest.start({**json.loads(info), "devices": devices.describe()})
        writer.commit()
        print("ready", digests.seed, flush=True)
        service.run(control=sys.stdin.fileno())
        writer.close()
        manifest.write(Path(folder))
    except Exception as error:
        # Other messages could quote an event.
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else type(error).__name__
        print(f"kvforensics: the collector stopped ({cause}); {folder} keeps what was committed", file=sys.stderr)
        status = 1
    shutil.rmtree(Path(settings.socket).parent, ignore_errors=True)
    sys.stderr.flush()
    # Before the writer is collected: after a failed write, closing the file would record a length that it lacks.
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
