"""One set of facts, two templates."""

import base64
import shlex
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

import kvforensics
from kvforensics.analysis import wording
from kvforensics.analysis.capture import Capture
from kvforensics.errors import BadInput
from kvforensics.plots.timeline import timeline
from kvforensics.report.output import markdown_text, write_private

MAX_ROWS = 500
MAX_DETAILED = 50
_FORMATS = {".html": "html", ".htm": "html", ".md": "md", ".markdown": "md"}


def format_of(path: Path) -> str:
    if path.suffix.lower() not in _FORMATS:
        raise BadInput(f"cannot tell the format of {path}; end its name in .html or .md")
    return _FORMATS[path.suffix.lower()]


def _facts(capture: Capture) -> dict[str, Any]:
    results = [part.results for part in capture._parts]
    engines = (
        f"{each.get('engine')} {each.get('version', '')}".strip()
        for result in results
        for each in result.sources.values()
    )
    devices = (
        f"{each['name']} ({each['uuid']}), driver {each['driver']}"
        for result in results
        for each in result.capture.get("devices", ())
    )
    arrivals = [each["arrived"] for each in capture._requests if each["arrived"]]
    ends = (min(arrivals), max(result.last_time for result in results)) if arrivals else ()
    return {
        "summary": capture._summary,
        "words": wording,
        "command": shlex.join(["kvforensics", "analyze", *map(str, capture.paths), *capture._options]),
        "engines": ", ".join(dict.fromkeys(engines)) or "none",
        "devices": "; ".join(dict.fromkeys(devices)),
        "period": " to ".join(wording.moment({"time": end}, date=True) for end in ends),
        "version": kvforensics.__version__,
        "max_rows": MAX_ROWS,
        "max_detailed": MAX_DETAILED,
    }


def write_report(capture: Capture, path: Path) -> list[Path]:
    """Returns the files written: HTML is one file, and Markdown has its picture beside it."""
    html = format_of(path) == "html"
    picture, picture_path = timeline(capture).png(), path.with_name(f"{path.stem}-timeline.png")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvforensics.report", "."),
        autoescape=html,
        # Every value passes through here, so a template cannot forget to escape one.
        finalize=wording.printable if html else markdown_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    source = f"data:image/png;base64,{base64.b64encode(picture).decode()}" if html else quote(picture_path.name)
    template = environment.get_template("report.html.jinja" if html else "report.md.jinja")
    write_private(path, template.render(_facts(capture), picture=source).encode(), capture)
    if html:
        return [path]
    write_private(picture_path, picture, capture)
    return [path, picture_path]
