"""A real `kvforensics lab` on loopback, with a token and folders of its own, open in Chromium."""

import contextlib
import json
import os
import secrets
import socket
import subprocess
import sys

from tests.browser import chromium_page
from tests.support import CLI, QUIET, wait_for

_CONFIG = {"ServerApp": {"terminals_enabled": False}, "LabApp": {"expose_app_in_browser": True}}
_PLACES = "JUPYTER_CONFIG_DIR JUPYTER_DATA_DIR JUPYTER_RUNTIME_DIR IPYTHONDIR JUPYTERLAB_SETTINGS_DIR"
_PLAIN = (
    *("-m", "jupyterlab", "case", "--ip=127.0.0.1", "--allow-root", "--LabApp.extension_manager=readonly"),
    *("--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"),
)
_NOTEBOOK = "window.jupyterapp?.shell.currentWidget"


class Lab:
    def __init__(self, page, url, token):
        self.page, self.url, self._token = page, url, token

    def run(self, notebook):
        """Opens it alone, runs all its cells, and returns their outputs."""
        self.page.goto(f"{self.url}lab/tree/{notebook}?reset&token={self._token}")
        self.page.wait_for_function(
            f"{_NOTEBOOK}?.context?.path === '{notebook}' && {_NOTEBOOK}.sessionContext.kernelDisplayStatus === 'idle'"
        )
        self.page.evaluate("window.jupyterapp.shell.collapseLeft()")
        self.command("notebook:run-all-cells", "docmanager:save")
        return self.page.locator(".jp-NotebookPanel:not(.lm-mod-hidden) .jp-OutputArea-output")

    def command(self, *names):
        for name in names:
            self.page.evaluate("async name => { await window.jupyterapp.commands.execute(name) }", name)


def _settle(home):
    for name, settings in {
        "JUPYTER_CONFIG_DIR/jupyter_lab_config.json": _CONFIG,
        # So that every cell is in the page.
        "JUPYTERLAB_SETTINGS_DIR/@jupyterlab/notebook-extension/tracker.jupyterlab-settings": {"windowingMode": "none"},
    }.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(json.dumps(settings))
    return {place: str(home / place) for place in (*_PLACES.split(), "JUPYTERLAB_WORKSPACES_DIR")}


@contextlib.contextmanager
def jupyter_lab(folder, *paths, height=1000, program=CLI, plain=False):
    """The case is `folder / "case"`. Its kernels end with it. `plain`: JupyterLab as a user would start it there."""
    home, token = folder / "home", secrets.token_hex(24)
    environment = os.environ | QUIET | _settle(home) | {"JUPYTER_TOKEN": token}
    command = [*([sys.executable, *_PLAIN] if plain else [*program, "lab", *paths]), "--no-browser", "--port=0"]
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as lab,
    ):

        def address():
            assert lab.poll() is None, (home / "log").read_text()
            with contextlib.suppress(OSError, ValueError):
                server = json.loads((home / f"JUPYTER_RUNTIME_DIR/jpserver-{lab.pid}.json").read_text())
                socket.create_connection(("127.0.0.1", server["port"])).close()  # it may not be listening yet
                return server["url"]

        try:
            with chromium_page(width=1280, height=height) as page:
                page.set_default_timeout(120_000)
                yield Lab(page, wait_for(address), token)
        finally:
            lab.terminate()
            try:
                lab.wait(30)
            except subprocess.TimeoutExpired:
                lab.kill()
