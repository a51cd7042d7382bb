"""The shared images that two models answer differently, and each model's accuracy on them."""

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.audits.proportions import difference_interval
from eclad_rapids.comparison.findings import BETTER, WORSE
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.runs.stored_run import StoredRun

_SIGNIFICANCE_LEVEL = 0.05  # for all rows of the table together


def shared_predictions(
    first: StoredRun, second: StoredRun, positions: tuple[np.ndarray, np.ndarray]
) -> pd.DataFrame:
    """Return both runs' label, answer and confidence for the images at their `positions`."""
    columns = {"name": first.store.read("image_name")[positions[0]].tolist()}
    for suffix, run, rows in zip("ab", (first, second), positions, strict=True):
        outputs = run.store.read("predicted_class")[rows].tolist()
        columns |= {
            f"class_{suffix}": np.array(run.plan.class_names, object)[run.classes()[rows]],
            f"predicted_{suffix}": list(map(run.plan.output_name, outputs)),
            f"confidence_{suffix}": run.confidence()[rows].astype(float),
            f"correct_{suffix}": ~run.is_wrong()[rows],
            f"image_{suffix}": rows,
        }
    table = pd.DataFrame(columns)
    if not set(table["class_a"]) & set(table["class_b"]):
        raise InputError(
            f"The shared images have the classes {some_of(table['class_a'].unique())} in one run, "
            f"and {some_of(table['class_b'].unique())} in the other. Name them alike."
        )
    return table


def changed_images(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the table that `Comparison.images` describes."""
    changed = predictions[predictions["predicted_a"] != predictions["predicted_b"]]
    order = np.lexsort((-changed["confidence_b"].fillna(0), changed["correct_b"]))
    return changed.iloc[order].reset_index(drop=True)


def accuracy_changes(predictions: pd.DataFrame) -> pd.DataFrame:
    """Return the table that `Comparison.accuracy` describes."""
    groups = [(None, predictions), *predictions.groupby("class_a")]
    rows = []
    for name, images in groups:
        old, new = images["correct_a"].to_numpy(), images["correct_b"].to_numpy()
        gain = difference_interval(new, old, np.arange(len(images)))
        fixed, broken = int((new & ~old).sum()), int((old & ~new).sum())
        # McNemar's exact test. With many classes, some would otherwise differ by chance.
        chance = 2 * stats.binom.cdf(min(fixed, broken), fixed + broken, 0.5)
        level = _SIGNIFICANCE_LEVEL / 2 / (1 if name is None else len(groups) - 1)
        change = BETTER if fixed > broken else WORSE
        rows.append(
            {
                "class": name,
                "images": len(images),
                "accuracy_a": old.mean(),
                "accuracy_b": new.mean(),
                "low": gain.low,
                "high": gain.high,
                "change": change if chance < level else None,
            }
        )
    return pd.DataFrame(rows)
