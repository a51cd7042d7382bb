"""How sure the top concept is. That concerns the explanation, so it is only a note."""

from collections.abc import Iterator

import numpy as np

from eclad_rapids._formatting import between, percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import NOTE, Finding
from eclad_rapids.experiments.limits import Limits


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    for top in measured.run.summary.report_order[:1].tolist():
        row = measured.concepts.loc[top]
        if np.isnan(row["low"]):
            return
        low, high, overlap = row["low"], row["high"], row["stability"]
        label = measured.run.review.label(top)
        size = between(f"{low:.2f}", f"{high:.2f}")
        text = f"The importance of {label} is {size}, where the strongest concept has 1."
        if not np.isnan(overlap):
            text += f" With other seeds, the closest concept overlaps it by {percent(overlap)}."
        if low < limits.stable_from * abs(row["importance"]) or overlap < limits.stable_from:
            text += " Another run may well give another top concept."
        figures = row[["low", "high", "stability"]].dropna().to_dict()
        yield Finding("stability", NOTE, text, figures, top)


CHECK = Check(kind="stability", revision=1, judge=_judge)
