"""Captures with samples of GPUs, as a collector stores them."""

import kvforensics
from kvforensics.collector.sources.ingest import Ingest, SourceIngest
from kvforensics.events.model import Event, Kind
from kvforensics.events.public_events import PublicEventParser
from kvforensics.events.settings import Settings
from kvforensics.store.layout import FIRST_SEGMENT
from kvforensics.store.writer import SegmentWriter
from tests.scenes import A, fingerprint, pool, prefill, read

START, GIB = 1.7e9, 2**30
NAME, DRIVER = "NVIDIA H100 80GB HBM3", "580.95.05"


def uuid(index, prefix="GPU"):
    return f"{prefix}-{0x5EC0DE00 + index:08x}-aaaa-bbbb-cccc-dddddddddddd"


def sample(second, gpu=0, gib=60, **changes):
    info = {"uuid": uuid(gpu), "name": NAME, "driver": DRIVER, "mig": False, "sampler": "one"}
    info |= {"memory_used": gib * GIB, "memory_total": 80 * GIB, "processes": 1, "other_processes": 0}
    info |= {"ecc_counter": "volatile", "ecc_corrected": 5, "ecc_uncorrected": 2, **changes}
    return Event(Kind.DEVICE, time=START + second, info={key: each for key, each in info.items() if each is not None})


def failure(second, gpu=0, error="GPU is lost"):
    named = {} if gpu is None else {"uuid": uuid(gpu)}
    return Event(Kind.DEVICE, time=START + second, info={**named, "error": error, "sampler": "one"})


def hazard(second, kind, gpu=0):
    return Event(Kind.HAZARD, pool=gpu + 1, time=START + second, info={"kind": kind})


def recorded(folder, ours, gpus=1, corrupt_at=None):
    """A pool on each GPU, read from second 0 to 100. The first pool's bytes may change unseen on the way."""
    names, vocabulary = [f"kv-{index}" for index in range(gpus)], PublicEventParser()
    public = [(0, pool(name)) for name in names]
    public += [(0, each) for name in names for each in prefill(f"on-{name}", A, 0, "acme", pool=name)]
    public += [(0, fingerprint(0, [7, 8, 9, 10], pool="kv-0"))]
    if corrupt_at:
        public += [(corrupt_at, fingerprint(0, [7, 8, 9, 99], pool="kv-0"))]
        public += [(corrupt_at, read("on-kv-0", 0, 4, pool="kv-0"))]
    public += [(100, read(f"on-{name}", 0, 4, pool=name)) for name in names]
    events = [each for second, event in public for each in vocabulary.translate(event | {"t": START + second})]
    for index, event in enumerate(events[:gpus]):
        event.info["gpu"] = uuid(index)
    folder.mkdir()
    writer = SegmentWriter(folder / FIRST_SEGMENT)
    ingest = Ingest(Settings(), writer.append)
    ingest.start({"devices": [{"uuid": uuid(index), "name": NAME, "driver": DRIVER} for index in range(gpus)]})
    source = SourceIngest(ingest, {"engine": "Recorder"})
    for event in sorted([*events, *ours], key=lambda each: each.time):
        (writer.append if event.kind == Kind.DEVICE else source.feed)(event)
    writer.close()
    return kvforensics.open(folder)


def eventful(folder, gpus=1):
    """On the first GPU: a neighbour from second 20 to 40, ECC errors at 50 and 60, and no samples from 80 to 90."""
    ours = [sample(second, gpu, 50 + gpu + second // 10) for gpu in range(1, gpus) for second in (0, 50, 100)]
    errors = {"ecc_corrected": 8, "ecc_uncorrected": 3}
    ours += [
        sample(0, gib=40),
        sample(20, gib=70, processes=2, other_processes=1, other_pids=[424242]),
        hazard(20, "shared-gpu"),
        sample(40, gib=40),
        sample(50, gib=40, ecc_corrected=8),
        sample(60, gib=40, **errors),
        hazard(60, "uncorrected-ecc"),
        failure(80),
        sample(90, gib=20, **errors),
        sample(100, gib=20, **errors),
    ]
    return recorded(folder, ours, gpus, corrupt_at=63)
