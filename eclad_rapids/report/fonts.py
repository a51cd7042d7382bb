"""Drawing users' text in charts, in whichever script it is."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from matplotlib import font_manager

from eclad_rapids._progress import log
from eclad_rapids._terminal import escaped, printable

_DEFAULT_FONT = "DejaVu Sans"  # which comes with Matplotlib


class ChartFonts:
    """The installed fonts that are needed to draw the given texts."""

    def __init__(self, texts: Iterable[object]) -> None:
        self._families = [_DEFAULT_FONT]
        self._missing = set(printable("".join(map(str, texts)))) - _characters(_DEFAULT_FONT)
        if not self._missing:
            return
        for family in _other_families():
            if found := self._missing & _characters(family):
                self._families.append(family)
                self._missing -= found
            if not self._missing:
                break
        if self._missing:
            log.warning(
                "No installed font has the characters %s, so charts show their codes. Install one "
                "that has, such as Noto Sans CJK, and delete Matplotlib's cached list of fonts.",
                "".join(sorted(self._missing)[:10]),
            )

    @property
    def style(self) -> Any:
        """Matplotlib's settings for drawing the texts."""
        return {"font.family": self._families, "text.parse_math": False}

    def legible(self, text: object) -> str:
        """Replace characters that would all be drawn as the same box with their codes."""
        return "".join(escaped(c) if c in self._missing else c for c in printable(str(text)))


def _other_families() -> list[str]:
    """List the installed font families that have a regular face."""
    fonts = font_manager.fontManager.ttflist
    regular = {font.name for font in fonts if (font.style, font.weight) == ("normal", 400)}
    # The Last Resort font claims every character, but draws only placeholder boxes.
    return sorted(name for name in regular if "Last Resort" not in name)


@cache
def _characters(family: str) -> frozenset[str]:
    path = font_manager.findfont(font_manager.FontProperties(family=[family]))
    return frozenset(map(chr, font_manager.get_font(path).get_charmap()))
