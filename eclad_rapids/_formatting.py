"""Numbers as text, for pages, sentences and terminals, and tables as JSON."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

# A folder's name may hold single spaces, but none at either end, and no comma or quotation mark.
_WORD = r"(?:[^\s/\\,'\"“”]|\b'\b)+"
_FOLDERS = re.compile(rf"(?<![^\s'\"“(=])(?:[A-Za-z]:)?[/\\](?:{_WORD}(?: {_WORD})*[/\\])+")


def percent(share: float) -> str:
    """Format a share as a percentage, never rounding a little to 0% or nearly all to 100%."""
    if math.isnan(share):
        return "–"
    if 0 < share < 0.001:
        return "<0.1%"
    if 0.999 < share < 1:
        return ">99.9%"
    return f"{share:.1%}".replace(".0%", "%") if share < 0.1 or share > 0.9 else f"{share:.0%}"


def figure(value: float | None) -> str:
    """Format a score with as many digits as are worth reading."""
    if value is None or math.isnan(value):
        return "–"
    if abs(value) < 10:
        return f"{value:z,.2f}"
    if abs(value) < 1000:
        return f"{value:z,.1f}"
    return f"{value:z,.0f}"


def quantity(value: float) -> str:
    """Format a measurement of any size, with at least three significant digits."""
    if math.isnan(value):
        return "–"
    return f"{value:z,.0f}" if abs(value) >= 100 else f"{value:z.3g}"


def counted(count: int, noun: str) -> str:
    """Return a phrase such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(phrases: Sequence[str]) -> str:
    """Join phrases as in "a, b and c"."""
    *others, last = phrases
    return f"{', '.join(others)} and {last}" if others else last


def between(low: str, high: str) -> str:
    """Put an interval into words that no one can take for a change from one end to the other."""
    return low if low == high else f"between {low} and {high}"


def distinct(names: Sequence[str], *additions: Sequence[str]) -> list[str]:
    """Tell equal names apart by the first additions, and any that are still equal by the next."""
    for added in additions:
        uses = Counter(names)
        names = [name + more * (uses[name] > 1) for name, more in zip(names, added, strict=True)]
    return list(names)


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    """Return a table's rows for JSON, with None for what is undefined."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def without_folders(text: object) -> str:
    """Cut each absolute path down to its last part, since paths name users and pages get sent."""
    # The home's own name may be beyond the pattern, as "Doe, Jane" is.
    return _FOLDERS.sub("", str(text).replace(f"{Path.home()}{os.sep}", "/home/"))


def without_home(text: str, root: Path | None) -> str:
    """Write ~ for the user's home, and for any other folder of that name such as one for scratch.

    Only names that start at a `root` above the home can hold those.
    """
    if root is None or root not in (home := Path.home()).parents:
        return text
    text = re.sub(rf"(?<![\w/+]){re.escape(home.relative_to(root).as_posix())}/", "~/", text)
    return re.sub(rf"(?<![\w/+])((?:[\w.-]{{1,40}}/){{1,3}}){re.escape(home.name)}/", r"\1~/", text)
