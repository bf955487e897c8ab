"""Gently test a rented, OpenAI-compatible endpoint for leaks. It can show one, and never says clean."""

import argparse
import contextlib
import json
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from kvforensics.cli import ci_options, shared
from kvforensics.errors import BadInput, warn

if TYPE_CHECKING:
    from kvforensics.api_audit.budget import Clock
    from kvforensics.api_audit.options import ApiAuditOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", metavar="URL", help="the base URL that you give an OpenAI client, such as https://HOST/v1")
    add("--model", required=True, metavar="NAME", help="the model's name in requests")
    add("--authorized", action="store_true", help="state that you may test this endpoint; or else nothing is sent")
    add("-o", "--output", type=Path, metavar="DIR", help="a new folder for the results (default: audit-api-DATE-TIME)")
    add("--api", choices=("chat", "completions"), help="(default: chat, or else completions)")
    add("--rate", type=float, default=20, metavar="N", help="requests a minute, at most (default: %(default)g)")
    add("--max-requests", type=int, default=180, metavar="N", help="in all, with retries (default: %(default)d)")
    add(
        "--max-tokens", type=int, default=250_000, metavar="N", help="of all prompts and answers (default: %(default)d)"
    )
    add("--rounds", type=int, default=12, metavar="N", help="of up to 12 requests each (default: %(default)d)")
    add("--prompt-words", type=int, default=1200, metavar="N", help="in a prompt, at most (default: %(default)d)")
    add("--answer-tokens", type=int, default=32, metavar="N", help="in an answer, at most (default: %(default)d)")
    add("--timeout", type=float, default=120, metavar="S", help="to wait for a response (default: %(default)g)")
    shared.add_json_argument(parser)
    ci_options.add_arguments(parser)
    parser.epilog = (
        "The tenants' keys are read from KVFORENSICS_API_KEY and KVFORENSICS_SECOND_API_KEY. "
        "Exit status: 1 leak, 2 bad input, 3 inconclusive, 4 a fault in kvforensics; never 0."
    )


def _options(arguments: argparse.Namespace) -> "ApiAuditOptions":
    from kvforensics.api_audit.options import ApiAuditOptions, Limits, parse_base_url, tenants_from_environment
    from kvforensics.api_audit.prompts import MIN_WORDS

    ranges = {
        "rate": (0.1, 6000),
        "max_requests": (1, 10_000),
        "max_tokens": (1, 100_000_000),
        "rounds": (1, 200),
        "prompt_words": (MIN_WORDS, 8000),
        "answer_tokens": (8, 16_000),
        "timeout": (0.1, 3600),
    }
    for name, (least, most) in ranges.items():
        if not least <= getattr(arguments, name) <= most:
            raise BadInput(f"--{name.replace('_', '-')} must be between {least:,} and {most:,}")
    if not arguments.model.strip():
        raise BadInput("--model is empty; give the model's name as your own requests have it")
    address, api = parse_base_url(arguments.url)
    if api and arguments.api not in (None, api):
        raise BadInput(f"the URL is that of the {api} API, but --api is {arguments.api}; give the base URL")
    return ApiAuditOptions(
        address=address,
        api=arguments.api or api,
        model=arguments.model,
        tenants=tenants_from_environment(),
        limits=Limits(arguments.max_requests, arguments.max_tokens, arguments.rate),
        rounds=arguments.rounds,
        prompt_words=arguments.prompt_words,
        answer_tokens=arguments.answer_tokens,
        timeout=arguments.timeout,
    )


@contextlib.contextmanager
def _stopping_between_requests(clock: "Clock") -> Iterator[None]:
    """The first signal lets the request in flight finish, so that it is not aborted. A second one hangs up."""

    def interrupt(*_: object) -> None:
        if clock.interrupted.is_set():
            raise KeyboardInterrupt
        clock.interrupted.set()
        with contextlib.suppress(OSError):  # the terminal may be gone
            warn("stopping once the request in flight is answered; interrupt again to hang up")

    previous = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, *shared.stop_signals())}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.redaction import destination
    from kvforensics.api_audit import budget, rendering, results, runner
    from kvforensics.report import checks, junit
    from kvforensics.report.output import write_private
    from kvforensics.store import atomic_files, folder

    options = _options(arguments)
    forbidden = ci_options.forbidden_among(arguments, results.HAZARDS)
    output = arguments.output or Path(time.strftime("audit-api-%Y%m%d-%H%M%S"))
    destination.require_empty_folder(output, [])
    print(rendering.plan_as_text(options), file=sys.stderr, flush=True)
    if not arguments.authorized:
        raise BadInput("nothing was sent; if you own this endpoint or have leave to test it, add --authorized")
    folder.create(output)
    clock = budget.Clock()
    try:
        with _stopping_between_requests(clock):
            result = runner.audit(options, clock)
    except BadInput:
        with contextlib.suppress(OSError):
            output.rmdir()
        raise
    as_json = json.dumps(result.to_dict())
    files = {rendering.JSON_NAME: as_json + "\n", rendering.PAGE_NAME: rendering.as_markdown(result)}
    try:
        atomic_files.write({output / name: text.encode() for name, text in files.items()})
    finally:
        # The result was paid for, so it is shown even if there is no room for it.
        print(as_json if arguments.json else rendering.as_text(result, output), flush=True)
    outcomes = rendering.as_checks(result, forbidden)
    if arguments.junit:
        write_private({arguments.junit: junit.render("audit-api", outcomes)})
    if failed := [kind for kind in forbidden if kind in result.hazards]:
        warn(f"failed by --fail-on: {', '.join(failed)}")
    if any(check.state == checks.FAILED for check in outcomes):
        return 1
    if clock.interrupted.is_set():
        raise KeyboardInterrupt
    return 3
