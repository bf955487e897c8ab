"""Showing a customer's text in Jupyter without leaving copies of it."""

import json
from pathlib import Path
from typing import Any

from kvforensics.store import atomic_files

MARKER = "Surfaced in the reader's answer:"  # every reveal's output has this line
_HOW_TO_PRINT = "To see the text, run the cell again with ipywidgets installed. print() shows it too, and saves it."


def show(html: str, plain: str, headline: str) -> None:
    """In an interactive session, use a widget: a notebook saves only its id, so no checkpoint gets the text.

    A batch runner would save the widget's content where clearing the cell does not remove it, so it gets a plain
    output. Neither is the cell's result, so IPython's history and output log get nothing.
    """
    import IPython

    ipython: Any = IPython
    if not _is_interactive(ipython.get_ipython()):
        ipython.display.display({"text/html": html, "text/plain": plain}, raw=True)
        return
    bundle: dict[str, Any] = {"text/plain": f"{headline}\n{_HOW_TO_PRINT}"}
    if widget := _widget(html):
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        bundle["application/vnd.jupyter.widget-view+json"] = view
    ipython.display.display(bundle, raw=True)


def _is_interactive(shell: Any) -> bool:
    """JupyterLab and editors allow input. nbconvert and papermill do not."""
    kernel = getattr(shell, "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def _widget(html: str) -> Any:
    try:
        import ipywidgets
    except ImportError:
        return None
    widget = ipywidgets.HTML(html, _view_count=0)

    def forget_once_cleared(change: Any) -> None:
        # JupyterLab can be set to save the content of all live widgets.
        if change.new == 0:
            widget.value = ""

    widget.observe(forget_once_cleared, "_view_count")
    return widget


def clear_checkpoints(folder: Path) -> list[Path]:
    """Remove revealed text from Jupyter's checkpoints of a folder's notebooks. Returns the files that were changed."""
    cleared = {}
    for path in sorted(folder.glob(".ipynb_checkpoints/*.ipynb")):
        try:
            notebook = json.loads(path.read_bytes())
            cells = [cell for cell in notebook["cells"] if MARKER in json.dumps(cell.get("outputs"))]
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            continue
        for cell in cells:
            cell["outputs"] = []
        if cells and not path.is_symlink():
            cleared[path] = json.dumps(notebook, indent=1).encode()
    atomic_files.write(cleared, "remove it, as it holds revealed text")
    return list(cleared)
