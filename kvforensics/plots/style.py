"""The figure, the axes and the text that all pictures share."""

import io
import math
import textwrap
from functools import cache, lru_cache
from typing import Any

import matplotlib
import noto_cjk_sans_otc
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from kvforensics.analysis.slots.clock import Clock
from kvforensics.text import format_time, printable

Style = dict[str, Any]  # keywords for a matplotlib artist

RED = "#d7191c"  # for findings alone
INK = "#222222"
FAINT = "#666666"
DPI = 130
WIDTH = 11.5  # inches
# Font sizes, in points.
SMALL = 8
NORMAL = 9
HEADING = 11
TEXT_BACKGROUND = {"facecolor": "white", "edgecolor": "none", "alpha": 0.9, "pad": 1.2}
_MAX_MEASURED = 200  # characters


class Picture(Figure):
    """A figure that shows itself in a notebook without pyplot. None of its text is read as mathematics or TeX."""

    def __init__(self, **options: Any) -> None:
        # On white whatever the user's style, as the colours are chosen for it.
        options = {"dpi": DPI, "facecolor": "white", "layout": "none", **options}
        super().__init__(**options)

    def draw(self, renderer: Any) -> None:
        for text in self.findobj(Text):
            text.set(parse_math=False, usetex=False)
            if not text.get_text().isascii():
                text.set_fontfamily(_families(text.get_text()))
        super().draw(renderer)

    def png(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=DPI, facecolor="white", pil_kwargs={"compress_level": 4})
        return image.getvalue()

    def _repr_png_(self) -> bytes:
        return self.png()


def notice(text: str) -> Picture:
    """A figure with only this text, for when there is nothing to draw."""
    lines = textwrap.wrap(_drawable(text), 100)
    figure = Picture(figsize=(8, 0.4 + 0.2 * len(lines)))
    figure.text(0.02, 0.5, "\n".join(lines), va="center", fontsize=NORMAL, color=INK)
    return figure


@cache
def _cjk_family() -> str:
    """matplotlib brings no font for Chinese, Japanese or Korean, and a server seldom has one."""
    path = str(noto_cjk_sans_otc.FONT_PATH)
    fontManager.addfont(path)
    return get_font(path).family_name


def _lacking(text: str, families: list[str]) -> set[str]:
    fonts = [get_font(findfont(FontProperties(family=[family]))) for family in families]
    return {char for char in text if char > "~" and not any(font.get_char_index(ord(char)) for font in fonts)}


def _families(text: str) -> list[str]:
    families = list(matplotlib.rcParams["font.family"])
    return [*families, _cjk_family()] if not text.isascii() and _lacking(text, families) else families


def _drawable(text: object) -> str:
    """Characters that the fonts lack are escaped, as two names must not turn into the same row of boxes."""
    shown = printable(text)
    lacking = set() if shown.isascii() else _lacking(shown, _families(shown))
    return "".join(ascii(char)[1:-1] if char in lacking else char for char in shown)


@lru_cache(4096)
def text_inches(text: str, size: float = SMALL) -> float:
    return (
        text_to_path.get_text_width_height_descent(
            text, FontProperties(family=_families(text), size=size), ismath=False
        )[0]
        / 72
    )


def shorten(name: object, inches: float, size: float = SMALL) -> str:
    """A user's text, cut to fit. It is cut in the middle, as ids tend to differ at their ends."""
    text = str(name)
    if len(text) > _MAX_MEASURED:
        text = text[: _MAX_MEASURED // 2] + text[-_MAX_MEASURED // 2 :]
    text = _drawable(text)
    fitted = text
    kept = len(text)
    while (width := text_inches(fitted, size)) > inches and kept > 2:
        kept = max(2, min(kept - 1, int(kept * inches / width)))
        fitted = f"{text[: kept - kept // 2]}…{text[-(kept // 2) :]}"
    return fitted


def request_label(request: str, tenant: str | None, inches: float, size: float = SMALL) -> str:
    name = shorten(request, inches, size)
    return name if tenant is None else f"{name} ({shorten(tenant, inches / 2, size)})"


def heading(figure: Figure, text: str) -> None:
    figure.suptitle(text, x=0.01, ha="left", fontsize=HEADING, color=INK)


def legend(figure: Figure, entries: list[Artist], **options: Any) -> None:
    options = {"loc": "outside lower center"} | options
    figure.legend(
        handles=entries, ncols=legend_shape(entries, figure.get_figwidth())[1], frameon=False, fontsize=SMALL, **options
    )


def legend_shape(entries: list[Artist], width: float) -> tuple[int, int]:
    """Rows and columns that fit the figure's width."""
    widths = [text_inches(str(entry.get_label())) + 0.56 for entry in entries]
    for rows in range(1, len(widths)):
        columns = math.ceil(len(widths) / rows)
        # matplotlib divides the entries among the columns in this way.
        if sum(column.max() for column in np.array_split(widths, columns)) < width - 0.3:
            return rows, columns
    return len(widths), 1


def open_frame(axes: Axes) -> None:
    """Small tick labels, and no lines at the top and the right."""
    axes.tick_params(labelsize=SMALL)
    axes.spines[["top", "right"]].set_visible(False)


def integer_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def time_axis(axes: Axes, clock: Clock) -> None:
    if clock.timed:
        axes.set_xlabel(f"seconds since {format_time(clock.start)} UTC", fontsize=NORMAL)
        axes.ticklabel_format(axis="x", style="plain", useOffset=False)
    else:
        axes.set_xlabel("event number", fontsize=NORMAL)
        integer_ticks(axes.xaxis)
