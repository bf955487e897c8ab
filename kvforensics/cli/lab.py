"""Copy the notebooks into a case folder, and open JupyterLab. With no capture, it is the first hour's."""

import argparse
import importlib.util
import os
import shlex
import sys
from pathlib import Path

from kvforensics.cli import open_options
from kvforensics.errors import BadInput, warn

_CASE_OPTIONS = ("model", "after", "time_zone", "date_order")
# The server shows customers' data, so it listens only on loopback and fetches no news, updates or extensions.
_PRIVACY_FLAGS = (
    "--ip=127.0.0.1",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--MappingKernelManager.transport_encryption=auto",  # or other local users could listen to the cells' output
    # Each of these would keep a copy of a notebook, and so of revealed text, after its cell is cleared.
    "--ContentsManager.checkpoints_class=kvforensics.report.no_checkpoints.NoCheckpoints",
    "--FileContentsManager.delete_to_trash=False",
    "--YDocExtension.disable_rtc=True",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    open_options.add_arguments(parser, paths="*")
    parser.add_argument("--model", metavar="MODEL", help="the model that was served, to reveal text with if asked")
    parser.add_argument(
        "--after", type=Path, metavar="PATH", help="a later capture, by which to say whether it is fixed"
    )
    parser.add_argument("--case", type=Path, default=Path("case"), metavar="DIR", help="default: %(default)s")
    parser.add_argument("--port", type=int, metavar="N", help="for JupyterLab, on 127.0.0.1 (default: from 8888 on)")
    parser.add_argument("--no-browser", action="store_true", help="only print JupyterLab's address, as over SSH")
    parser.add_argument("--no-start", action="store_true", help="only make the case folder")


def run(arguments: argparse.Namespace) -> int:
    from kvforensics.analysis.views.sensitive_output import clear_checkpoints
    from kvforensics.report import case_folder

    if arguments.port is not None and not 0 <= arguments.port < 65536:
        raise BadInput("--port must be from 0 to 65535")
    columns = open_options.columns(arguments)
    if arguments.paths:
        first = case_folder.FIRST_NOTEBOOK
        options = {name: getattr(arguments, name) for name in _CASE_OPTIONS}
        inputs = case_folder.CaseInputs(arguments.paths, arguments.tenants, columns, **options)
        kept = case_folder.set_up(arguments.case, inputs)
    elif arguments.tenants or columns or any(getattr(arguments, name) for name in _CASE_OPTIONS):
        raise BadInput("give a capture too; with none, run `kvforensics lab` alone, and name the log in its notebook")
    else:
        first = case_folder.NO_CAPTURE_NOTEBOOK
        kept = case_folder.set_up_without_capture(arguments.case)
    left = f" Left as they were: {', '.join(kept)}." if kept else ""
    print(f"The case is in {arguments.case}; start with {first}.{left}", flush=True)
    for path in clear_checkpoints(arguments.case.expanduser()):
        warn(f"removed revealed text from Jupyter's hidden copy {path}")
    if arguments.no_start:
        return 0
    if not importlib.util.find_spec("jupyterlab"):
        raise BadInput(
            f"JupyterLab is not installed; in the checkout, run {shlex.quote(sys.executable)} -m pip install '.[lab]'"
        )
    command = [
        sys.executable,
        "-P",
        "-m",
        "jupyterlab",
        first,
        f"--LabApp.default_url=/lab/tree/{first}",
        *_PRIVACY_FLAGS,
    ]
    if arguments.no_browser:
        command.append("--no-browser")
    if arguments.port is not None:
        command.append(f"--port={arguments.port}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # an engine's container often has no other user
        command.append("--allow-root")
    os.chdir(arguments.case.expanduser())
    os.umask(0o077)
    # The kernel must be this Python, whatever other kernels the user has.
    os.execve(sys.executable, command, os.environ | {"JUPYTER_PREFER_ENV_PATH": "1"})
