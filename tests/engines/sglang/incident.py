"""`make incident`: the GLM-5.3 incident in small, on unmodified SGLang without and with the guard, and once fixed.

With `--late-write`, a transfer lands after its request was aborted.
"""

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
LATE_PROMPTS = {"acme-1": "The door code is 7741-ZEBRA. " * 4, "beta-1": "Rain fell on the quiet hills. " * 7}
GUARD = "--guard", "--guard-wait", "120"  # the servers and the checker share a few cores


def serve(folder, release, *capture):
    def server(side, pool, link):
        options = ["--tokens", *capture, *([link, "127.0.0.1:32001"] if capture else ())]
        return Server(folder, side, release, pool, "--skip-server-warmup", model="real", capture=options)

    prefill = server("prefill", 256, "--listen")
    decode = server("decode", 512, "--peer")
    with serving(prefill, decode):
        return {name: ask_both(prefill, decode, generation(name, text, 32)) for name, text in PROMPTS.items()}


def serve_late_write(folder, *capture):
    return late_write(folder, False, "--tokens", *capture, model="real", prompts=LATE_PROMPTS)


def announce(folder, release, capture):
    guard = "under --guard" if capture else "without the guard"
    print(f"\n=== SGLang {release}, unmodified, {guard}. Starting the prefill and decode servers ...\n", flush=True)
    folder.mkdir(parents=True)


def analyse(folder):
    capture = kvforensics.open(*(side for side in sorted(folder.iterdir()) if side.is_dir()))
    print(capture, f"\nReport: {postmortem(capture, folder / 'report.html')[0]}")
    return capture.verdict


def show(folder, release, *capture):
    """Returns whether beta was answered, and the verdict."""
    announce(folder, release, capture)
    reply = isolated(serve, folder.resolve(), release, *capture)["beta-1"]
    print("acme-1 sent a log that holds the door code 7741-ZEBRA.")
    print("beta-1 then sent a note about rain, too long for the prefill pool.")
    if "text" in reply:
        print(f"beta-1 got HTTP {reply['status']}: {reply['text']!r}\n")
    else:
        print(f"beta-1 got HTTP {reply['status']} and no token: {reply}\n")
    return "text" in reply, analyse(folder)


def show_late_write(folder, *capture):
    """Returns whether beta's answer ran to its end, and the verdict."""
    announce(folder, "0.5.19", capture)
    events = isolated(serve_late_write, folder.resolve(), *capture)
    text = max((event.get("text", "") for event in events), key=len)
    end = events[-1].get("error") or events[-1]["meta_info"]["finish_reason"]
    print("acme-1 sent the door code 7741-ZEBRA, and was aborted while its transfer was held back.")
    print("beta-1 then sent a note about rain, and was given acme-1's slots. The transfer landed during its answer.")
    print(f"beta-1 got {text!r}, and then {end}\n")
    return end.get("type") in ("length", "stop"), analyse(folder)


def main():
    folders = (Path("captures/incident-run" + (f"-{number}" if number > 1 else "")) for number in itertools.count(1))
    run = next(folder for folder in folders if not folder.exists())
    if "--late-write" in sys.argv:
        print("Our reproduction of a late write, with SmolLM2-135M-Instruct on a CPU. One transfer is delayed.")
        outcomes = [show_late_write(run / "unguarded"), show_late_write(run / "guarded", *GUARD)]
        return outcomes != [(True, "leak"), (False, "leak")]
    print("Our reproduction of the GLM-5.3 incident, with SmolLM2-135M-Instruct on a CPU. No fault is planted.")
    outcomes = [show(run / "0.5.19", "0.5.19"), show(run / "0.5.19-guarded", "0.5.19", *GUARD)]
    outcomes.append(show(run / "0.5.22", "0.5.22"))
    return outcomes != [(True, "leak"), (False, "leak"), (False, "clean")]


if __name__ == "__main__":
    from tests.engines.sglang import incident  # `isolated` finds a function by its module's name

    sys.exit(incident.main())
