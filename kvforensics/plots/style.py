"""The figure and the text that all pictures share."""

import io
import textwrap
from datetime import datetime, timezone
from functools import lru_cache
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from kvforensics.analysis.slots.clock import Clock
from kvforensics.analysis.views.wording import printable

RED = "#d7191c"  # for findings alone
INK, FAINT = "#222222", "#666666"
DPI = 130
WIDTH = 11.5  # inches
SMALL, NORMAL, HEADING = 8, 9, 11  # points
BACKING = {"facecolor": "white", "edgecolor": "none", "alpha": 0.9, "pad": 1.2}
_LONGEST = 200  # characters that are worth measuring


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot. None of its text is read as mathematics or TeX."""

    def __init__(self, **options: Any) -> None:
        # On white whatever the user's style, as the colours are chosen for it.
        options = {"dpi": DPI, "facecolor": "white", "layout": "none", **options}
        super().__init__(**options)

    def draw(self, renderer: Any) -> None:
        for text in self.findobj(Text):
            text.set(parse_math=False, usetex=False)
        super().draw(renderer)

    def png(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=DPI, facecolor="white", pil_kwargs={"compress_level": 4})
        return image.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def notice(text: str) -> Picture:
    """In place of a picture that would have nothing in it."""
    lines = textwrap.wrap(drawable(text), 100)
    figure = Picture(figsize=(8, 0.4 + 0.2 * len(lines)))
    figure.text(0.02, 0.5, "\n".join(lines), va="center", fontsize=NORMAL, color=INK)
    return figure


def drawable(text: object) -> str:
    """What the fonts lack is spelled out, as two names must not turn into the same row of boxes."""
    shown = printable(text)
    if shown.isascii():
        return shown
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in matplotlib.rcParams["font.family"]]
    return "".join(
        each if any(font.get_char_index(ord(each)) for font in fonts) else ascii(each)[1:-1] for each in shown
    )


@lru_cache(4096)
def inches(text: str, size: float = SMALL) -> float:
    return text_to_path.get_text_width_height_descent(text, FontProperties(size=size), ismath=False)[0] / 72


def label(name: object, room: float = 1.7, size: float = SMALL) -> str:
    """A user's text, cut in the middle to fit `room` inches. Ids tend to differ at their ends."""
    text = str(name)
    shown = drawable(text if len(text) <= _LONGEST else text[: _LONGEST // 2] + text[-_LONGEST // 2 :])
    fitted, kept = shown, len(shown)
    while (width := inches(fitted, size)) > room and kept > 2:
        kept = max(2, min(kept - 1, int(kept * room / width)))
        fitted = f"{shown[: kept - kept // 2]}…{shown[-(kept // 2) :]}"
    return fitted


def who(request: str, tenant: str | None, room: float, size: float = SMALL) -> str:
    return label(request, room, size) + ("" if tenant is None else f" ({label(tenant, room / 2, size)})")


def heading(figure: Figure, text: str) -> None:
    figure.suptitle(text, x=0.01, ha="left", fontsize=HEADING, color=INK)


def legend(figure: Figure, entries: list[Artist], **options: Any) -> None:
    options = {"loc": "outside lower center"} | options
    figure.legend(handles=entries, ncols=legend_shape(entries)[1], frameon=False, fontsize=SMALL, **options)


def legend_shape(entries: list[Artist]) -> tuple[int, int]:
    """Rows and columns that fit the figure's width."""
    widths = [inches(str(each.get_label())) + 0.56 for each in entries]
    for rows in range(1, len(widths)):
        columns = -(-len(widths) // rows)
        # Columns are filled from the left, and the first ones get what does not divide.
        starts = [index * (len(widths) // columns) + min(index, len(widths) % columns) for index in range(columns + 1)]
        if sum(max(widths[starts[index] : starts[index + 1]]) for index in range(columns)) < WIDTH - 0.3:
            return rows, columns
    return len(widths), 1


def counting(axis: Axis, ticks: Any = "auto") -> None:
    axis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def time_axis(axes: Axes, clock: Clock) -> None:
    if clock.timed:
        since = datetime.fromtimestamp(clock.start, timezone.utc).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]
        axes.set_xlabel(f"seconds since {since} UTC", fontsize=NORMAL)
        axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    else:
        axes.set_xlabel("event number", fontsize=NORMAL)
        counting(axes.xaxis)
