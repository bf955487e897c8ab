"""A real JupyterLab on loopback, with a token and folders of its own. It asks no other host for anything."""

import contextlib
import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import nbformat

from tests.support import QUIET, wait_for

_OPTIONS = [
    "--no-browser",
    "--allow-root",
    "--ServerApp.ip=127.0.0.1",
    "--ServerApp.port=0",
    "--ServerApp.terminals_enabled=False",
    "--LabApp.news_url=None",
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    "--LabApp.extension_manager=readonly",
    "--LabApp.expose_app_in_browser=True",
]
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "extensionmanager-extension/plugin": {"enabled": False},
    "notebook-extension/tracker": {"windowingMode": "none"},  # so that every cell is in the page
}


class Lab:
    def __init__(self, folder, url, token):
        self.folder, self.url, self._token = folder, url, token

    def write(self, name, *cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata["kernelspec"] = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, self.folder / name)

    def open(self, page, name):
        page.goto(f"{self.url}lab/tree/{name}?reset&token={self._token}")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'", timeout=120_000
        )
        page.evaluate("window.jupyterapp.shell.collapseLeft()")

    def command(self, page, name):
        """Such as `notebook:run-all-cells` or `docmanager:save`."""
        page.evaluate("async name => { await window.jupyterapp.commands.execute(name) }", name)


@contextlib.contextmanager
def jupyter_lab(folder):
    """Serves the folder. Its kernels end with it."""
    token = secrets.token_hex(24)
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        for plugin, settings in _SETTINGS.items():
            path = home / f"JUPYTERLAB_SETTINGS_DIR/@jupyterlab/{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))
        places = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
        places += ("JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")
        environment = os.environ | QUIET | {place: str(home / place) for place in places} | {"JUPYTER_TOKEN": token}
        command = [sys.executable, "-m", "jupyterlab", *_OPTIONS, f"--ServerApp.root_dir={folder}"]
        with (
            (home / "log").open("w") as log,
            subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as server,
        ):

            def address():
                assert server.poll() is None, (home / "log").read_text()
                with contextlib.suppress(OSError, ValueError):
                    return json.loads((home / f"JUPYTER_RUNTIME_DIR/jpserver-{server.pid}.json").read_text())["url"]

            try:
                yield Lab(Path(folder), wait_for(address), token)
            finally:
                server.send_signal(signal.SIGTERM)
                try:
                    server.wait(30)
                except subprocess.TimeoutExpired:
                    server.kill()
