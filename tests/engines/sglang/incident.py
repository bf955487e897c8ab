"""`make incident`: the GLM-5.3 incident in small, on unmodified SGLang, and then on the release that fixed it."""

import itertools
import sys
from pathlib import Path

import kvforensics
from kvforensics.report.postmortem import postmortem
from tests.engines.sglang.scenarios import late_write
from tests.engines.sglang.servers import Server, ask_both, generation, isolated, serving

DOOR_LOG = "Front desk log\n" + "".join(f"Day {day}: The door code is 7741-ZEBRA.\n" for day in range(1, 13))
TOO_LONG = "Please summarise this. " + "Rain fell on the quiet hills. " * 34
PROMPTS = {"acme-1": DOOR_LOG, "beta-1": f"<|im_start|>user\n{TOO_LONG}<|im_end|>\n<|im_start|>assistant\n"}


def serve(folder, release):
    prefill, decode = (
        Server(folder, side, release, pool, "--skip-server-warmup", model="real", capture=["--tokens"])
        for side, pool in (("prefill", 256), ("decode", 512))
    )
    with serving(prefill, decode):
        return {name: ask_both(prefill, decode, generation(name, text, 32)) for name, text in PROMPTS.items()}


def show(folder, release):
    print(f"\n=== SGLang {release}, unmodified. Starting a prefill and a decode server ...\n", flush=True)
    folder.mkdir(parents=True)
    reply = isolated(serve, folder.resolve(), release)["beta-1"]
    print("acme-1 sent a log that holds the door code 7741-ZEBRA.")
    print("beta-1 then sent a note about rain, too long for the prefill pool.")
    print(f"beta-1 got HTTP {reply['status']}: {reply.get('text', 'an error')!r}\n")
    capture = kvforensics.open(folder / "prefill", folder / "decode")
    print(capture, f"\nReport: {postmortem(capture, folder / 'report.html')[0]}")
    return capture.verdict


if __name__ == "__main__":
    from tests.engines.sglang.incident import show  # `isolated` finds `serve` by its module's name

    folders = (Path("captures/incident-run" + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    run = next(folder for folder in folders if not folder.exists())
    if "--late-write" in sys.argv:
        run.mkdir()
        isolated(late_write, run.resolve(), False, "--tokens")
        print(kvforensics.open(*(each for each in run.iterdir() if each.is_dir())), f"\nCaptures: {run}")
        sys.exit()
    print("Our reproduction of the GLM-5.3 incident, with SmolLM2-135M-Instruct on a CPU. No fault is planted.")
    sys.exit([show(run / release, release) for release in ("0.5.19", "0.5.22")] != ["leak", "clean"])
