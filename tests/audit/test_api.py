"""The content that the audit makes up, and the delays that it asks of its engine."""

import base64
import io
import threading
import types

import torch

from kvforensics.audit.api import media
from kvforensics.audit.late_operation import LateOperation
from kvforensics.engines import delays
from kvforensics.events.delays import LOAD, SAVE, TRANSFER, VARIABLE
from tests.support import wait_for


def test_torch_reads_our_embeddings():
    rows = media.embeddings("a", 300, 7)
    loaded = torch.load(io.BytesIO(base64.b64decode(media.as_torch_file(rows))), weights_only=True)
    assert torch.equal(loaded, torch.tensor(rows))


def with_delays(class_name, **methods):
    module = types.ModuleType("engine")
    setattr(module, class_name, type(class_name, (), {"__module__": "engine", **methods}))
    delays.install(module)
    return getattr(module, class_name)()


def test_one_operation_of_the_kind_is_held_and_the_next_overtakes_it(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    done = []
    controller = with_delays(
        "HiCacheController", **dict.fromkeys(("_page_backup", "_page_transfer"), lambda _, name: done.append(name))
    )
    late = LateOperation(tmp_path, SAVE)
    is_held = threading.Event()
    late.arm(is_held.set, lambda: [0])
    controller._page_transfer(LOAD)
    first = threading.Thread(target=controller._page_backup, args=["first"])
    first.start()
    wait_for(is_held.is_set)
    controller._page_backup("second")
    late.end()
    first.join()
    assert done == [LOAD, "second", "first"]


def test_a_held_nixl_transfer_is_in_progress_until_it_is_released(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    posted = []
    agent = with_delays(
        "nixl_agent",
        transfer=lambda _, handle: posted.append(handle) or "DONE",
        check_xfer_state=lambda _, handle: "DONE",
        release_xfer_handle=lambda _, handle: None,
    )
    late = LateOperation(tmp_path, TRANSFER)
    late.arm(lambda: None, lambda: [0])
    assert (agent.transfer("first"), agent.transfer("second"), agent.check_xfer_state("first")) == (
        "PROC",
        "DONE",
        "PROC",
    )
    late.end()
    assert (agent.check_xfer_state("first"), posted) == ("DONE", ["second", "first"])
