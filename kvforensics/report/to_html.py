"""A document as one HTML file that loads nothing and runs nothing."""

import base64

import jinja2

from kvforensics.report import document as doc
from kvforensics.text import printable


def render(document: doc.Document) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvforensics.report", "."),
        autoescape=True,
        # Applied to every value, so the template cannot forget one. A macro's output has been through it already.
        finalize=lambda value: value if hasattr(value, "__html__") else printable(value),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("report.html.jinja").render(
        document=document,
        inlines=doc.inlines,
        anchor=doc.anchor,
        kind=lambda block: type(block).__name__,
        encoded=lambda png: base64.b64encode(png).decode(),
    )
