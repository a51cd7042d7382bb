"""Reading a column of text as numbers, however a spreadsheet has written them."""

import numpy as np
import pandas as pd

_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"


def _read_with(cells: pd.Series, decimal: str, thousands: str) -> pd.Series:
    """Read the cells that are well formed with these marks. The others become NaN."""
    gap = f"[{thousands}{_GAPS}]"
    whole = rf"[0-9]*|[1-9][0-9]{{0,2}}(?:{gap}[0-9]{{2,3}})*{gap}[0-9]{{3}}"
    cells = cells.str.strip().str.replace("\N{MINUS SIGN}", "-")
    fits = cells.str.fullmatch(rf"[+-]?(?:{whole})(?:[{decimal}][0-9]*)?(?:[eE][+-]?[0-9]+)?")
    plain = cells.where(fits, "").str.replace(gap, "", regex=True).str.replace(decimal, ".")
    numbers = pd.to_numeric(plain, errors="coerce").astype(float)
    return numbers.where(np.isfinite(numbers))


def _readings(cells: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Read a column with a decimal point, and with a decimal comma.

    If its cells show which of the two it uses, both results are that reading.
    """
    point, comma = _read_with(cells, ".", ","), _read_with(cells, ",", ".")
    shows_point, shows_comma = (a.notna() & b.isna() for a, b in ((point, comma), (comma, point)))
    if shows_point.any() == shows_comma.any():
        return point.fillna(comma), comma.fillna(point)
    return (point, point) if shows_point.any() else (comma, comma)


def as_numbers(cells: pd.Series) -> pd.Series:
    """Read a column as numbers, with NaN for other text. In doubt, a point is the decimal mark."""
    return _readings(cells)[0]


def doubtful_number(cells: pd.Series) -> str | None:
    """Return a cell such as 1,250 if its column leaves open whether that is over a thousand."""
    point, comma = _readings(cells)
    doubtful, numbers = cells[point.notna() & (point != comma)], cells[point.notna()]
    # A program writes 1.375 beside 2, but neither 1.250 beside 2 nor, as a rule, beside 987.
    plain = r"-?[0-9]+" if doubtful.str.endswith("0").any() else r"-?[0-9]{3}"
    is_open = numbers.str.contains(",").any() or numbers.str.fullmatch(plain).any()
    return doubtful.iloc[0] if len(doubtful) and is_open else None
