"""`python -m tests.untrusted.fuzz HARM FIRST STOP` harms a capture for each seed, and prints what goes wrong.

Each case may take 10 s of processor time, in a process that cannot have more than 2 GiB.
"""

import contextlib
import json
import random
import resource
import shutil
import signal
import sys
import tempfile
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

import kvforensics
from tests.support import KEPT, ROOT
from tests.untrusted.harm import HARMS

FORMATS = ROOT / "tests/store/formats"
ORIGINALS = [sorted((ROOT / "captures" / name).rglob("*.h5")) for name in KEPT]
ORIGINALS += [sorted(FORMATS.glob(f"version-{name}.h5")) for name in ("2", "3-[dp]*", "3-[rs]*", "5-*", "4-*2")]
SECONDS = 10
BYTES = 2 << 30


class TooSlow(BaseException):
    pass


def _too_slow(*_):
    raise TooSlow


@contextlib.contextmanager
def capped():
    signal.signal(signal.SIGPROF, _too_slow)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def accusations(capture):
    return {(each["reader"]["request"], each["kind"]) for each in capture.to_dict()["findings"]}


@cache
def _original(files):
    return kvforensics.open(*files)


def _questions(capture, chance, folder):
    numbers = capture.requests.index.tolist()
    yield from (lambda name=name: getattr(capture, name) for name in ("findings", "hazards", "coverage", "gaps"))
    yield from (lambda name=name: getattr(capture, name) for name in ("tensors", "devices", "tenants", "health"))
    yield lambda: (repr(capture), capture._repr_html_(), json.dumps(capture.to_dict(), allow_nan=False))
    for number in chance.sample(numbers, min(2, len(numbers))):
        yield lambda number=number: repr(capture.explain(number))
        for question in (capture.lineage, capture.context, capture.block_table):
            yield lambda question=question, number=number: question(number)
    rare = [
        lambda: kvforensics.postmortem(capture, folder / "report.html"),
        lambda: kvforensics.export_redacted(capture, folder / "redacted"),
        lambda: repr(kvforensics.compare(capture, capture)),
        lambda: kvforensics.trigger(capture),
        lambda: capture.slot_history(1, capture.coverage.index[0]) if len(capture.coverage) else None,
    ]
    yield from (each for each in rare if chance.random() < (0.1 if each is rare[0] else 0.3))


def case(harm, seed, folder, log):
    chance = random.Random(seed)
    originals = chance.choice(ORIGINALS)
    files = []
    for original in originals:
        (folder / original.parent.name).mkdir(exist_ok=True)
        files.append(Path(shutil.copy(original, folder / original.parent.name)))
    victim = chance.choice(files)
    log.append(f"{originals[files.index(victim)].relative_to(ROOT)}: {HARMS[harm](victim, chance)}")
    try:
        with capped():
            capture = kvforensics.open(*files)
    except kvforensics.BadInput as error:
        assert "; " in str(error), f"no next step: {error}"
        return "refused"
    if harm == "accident":
        whole = _original(tuple(originals))
        if capture.requests.equals(whole.requests) and len(capture.gaps) == len(whole.gaps):
            assert (capture.verdict, accusations(capture)) == (whole.verdict, accusations(whole))
            return "unharmed"
        assert capture.verdict != "clean"
        assert any(victim.name in why for why in capture.gaps.why)
        assert {reader for reader, _ in accusations(capture)} <= {reader for reader, _ in accusations(whole)}
    for question in _questions(capture, chance, folder):
        with capped(), contextlib.suppress(kvforensics.BadInput):
            question()
    return "analysed"


def main(harm, first, stop):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    outcomes = Counter()
    for seed in range(int(first), int(stop)):
        with tempfile.TemporaryDirectory() as folder:
            log = []
            try:
                outcomes[case(harm, seed, Path(folder), log)] += 1
            except (Exception, TooSlow) as error:
                outcomes["failed"] += 1
                frames = [each for each in traceback.extract_tb(error.__traceback__) if "site-p" not in each.filename]
                print(f"{harm} {seed} {log}: {error!r:.200}", *traceback.format_list(frames[-2:]), file=sys.stderr)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
