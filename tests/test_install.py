"""Installed as a user would: outside the checkout, and run by someone who is not root and cannot write to it.

`KVFORENSICS_TEST_PYTHON` names another Python to install into.
"""

import os
import sys

import pytest

from tests.jupyter_lab import jupyter_lab
from tests.support import ROOT, Page, run

PYTHON = os.environ.get("KVFORENSICS_TEST_PYTHON", sys.executable)
# In a user namespace root's files are the user's own, but their modes hold.
UNPRIVILEGED = ["unshare", "--map-user=1000", "--map-group=1000"] * (os.geteuid() == 0)
LEAK = "beta-1 (beta) read 32 tokens of acme-1 (acme)"

# Without what only Linux has, and failing if anything reaches for the network.
ELSEWHERE = """
import mmap, signal, socket, sys
del mmap.MAP_POPULATE, signal.sigtimedwait, socket.AF_UNIX, socket.send_fds
def offline(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(offline)
from kvforensics.cli.main import main
sys.exit(main(["demo", "--recorded"]))
"""
HELP = """
import contextlib, sys
from kvforensics.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
print(sorted({"numpy", "h5py", "pandas", "matplotlib", "numba", "torch"} & set(sys.modules)))
"""


def succeeds(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


class Installation:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin/python"
        self.program = [*UNPRIVILEGED, folder / "bin/kvforensics"]
        succeeds(PYTHON, "-m", "venv", folder)

    def add(self, requirement):
        succeeds("chmod", "-R", "u+w", self.folder)
        succeeds(self.python, "-m", "pip", "uninstall", "--yes", "kvforensics")
        succeeds(self.python, "-m", "pip", "install", "--no-compile", requirement)
        succeeds("chmod", "-R", "a-w", self.folder)


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        yield (made := Installation(tmp_path_factory.mktemp("installed")))
    succeeds("chmod", "-R", "u+w", made.folder)


@pytest.mark.slow
def test_the_wheel_shows_the_demo_without_torch_network_or_linux_and_writes_a_report(installation, tmp_path):
    succeeds(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    installation.add(*tmp_path.glob("*.whl"))
    assert "No module named 'torch'" in run(installation.python, "-c", "import torch", cwd=tmp_path).stderr
    assert LEAK in succeeds(*UNPRIVILEGED, installation.python, "-c", ELSEWHERE, cwd=tmp_path)
    assert (tmp_path / "captures/demo-run/triage.ipynb").exists()
    succeeds(*installation.program, "report", "captures/demo-run", "-o", "report.html", cwd=tmp_path)
    assert "beta-1" in Page((tmp_path / "report.html").read_text()).text


@pytest.mark.slow
def test_from_a_git_url_the_lab_runs_its_first_notebook(installation, tmp_path):
    # The pip of Python 3.11 takes no URL without a host.
    installation.add(f"kvforensics[lab] @ git+{ROOT.resolve().as_uri().replace('//', '//localhost', 1)}")
    assert LEAK in succeeds(*installation.program, "demo", "--recorded", "-o", "demo", cwd=tmp_path)
    with jupyter_lab(tmp_path, "demo", program=installation.program) as lab:
        shown = "".join(lab.run("triage.ipynb").all_inner_texts())
    assert "beta-1" in shown and "Traceback" not in shown


def test_help_loads_no_heavy_library():
    assert succeeds(sys.executable, "-c", HELP).endswith("\n[]\n")
