"""Labels that are more than one class for each image: several names, or numbers."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.source import Source
from eclad_rapids.store.columns import as_numbers

_THOUSANDS = r"-?[1-9]\d{0,2}([.,]\d{3})+"
_SEPARATOR = re.compile(r"[|;,]")


def names_in(label: str) -> list[str]:
    """Split a label such as "Effusion|Mass" into its names. An empty label has none."""
    names = (name.strip(" []'\"") for name in _SEPARATOR.split(label))  # as pandas writes a list
    return list(dict.fromkeys(filter(None, names)))


def lists_several_names(images: Source) -> bool:
    """Say whether some labels look like lists. A comma alone may be part of a name."""
    if numbers_of(images.class_names) is not None:
        return False
    uses = Counter(name for label in images.class_names for name in names_in(label))
    return any(
        "|" in label or (len(names := names_in(label)) > 1 and any(uses[n] > 1 for n in names))
        for label in images.class_names
    )


def numbers_of(labels: tuple[str, ...]) -> np.ndarray | None:
    """Return labels as numbers, or None unless each is one."""
    numbers = as_numbers(pd.Series(labels, dtype=str))
    return numbers.to_numpy(float) if numbers.notna().all() else None


def are_measurements(images: Source) -> bool:
    """Say whether a manifest's labels are numbers, of which some are not whole."""
    numbers = numbers_of(images.class_names)
    return images.columns is not None and numbers is not None and bool((numbers % 1).any())


def name_table(images: Source) -> pd.DataFrame:
    """Return a column of ones and zeros for each name that the images' labels list."""
    listed = [names_in(label) for label in images.class_names]
    names = {name for each in listed for name in each}
    titles = sorted(names, key=int if all(map(str.isdecimal, names)) else str)
    of_labels = np.array([[title in each for title in titles] for each in listed], float)
    return pd.DataFrame(of_labels[images.classes], columns=titles)


def label_numbers(cells: pd.Series) -> pd.Series:
    """Read a column of labels as numbers. True and false are 1 and 0, and other text is NaN."""
    marked, is_plain = cells[cells.str.contains("[.,]")], cells.str.fullmatch(r"-?\d{3}")
    may_be_thousands = len(marked) and marked.str.fullmatch(_THOUSANDS).all()
    if may_be_thousands and (is_plain.any() or marked.str.contains(",").any()):
        raise InputError(
            f"The label {marked.iloc[0]} could have thousands or decimals, and no other in its "
            "column shows which. Save it with no separator of thousands, and with a decimal point."
        )
    return as_numbers(cells.str.lower().replace({"true": "1", "false": "0"}))


def number_table(images: Source, title: str) -> pd.DataFrame:
    """Return the images' single labels as a column of numbers."""
    cells = pd.Series(images.class_names, dtype=str)
    if (numbers := label_numbers(cells)).isna().any():
        raise InputError(
            f"The labels {some_of(map(repr, cells[numbers.isna()]))} are not numbers, and "
            "regression needs one for every image. Correct them, or name the right columns with "
            "--targets."
        )
    return pd.DataFrame({title: numbers.to_numpy(float)[images.classes]})


def with_labels(
    images: Source,
    class_names: tuple[str, ...],
    labels: np.ndarray | None,
    classes: np.ndarray,
) -> Source:
    """Return the images with other labels and classes, in the order of their names."""
    images = replace(images, class_names=class_names, classes=classes, labels=labels)
    is_index = all(name.isdecimal() for name in images.names)
    order = np.argsort(np.array(images.names, int if is_index else str), kind="stable")
    return images.subset(order.tolist())


def is_in_class(groups: sparse.sparray, position: int) -> np.ndarray:
    """Say for each image whether it has the class at this position."""
    return groups[:, [position]].toarray()[:, 0] > 0


def main_classes(groups: np.ndarray | sparse.sparray) -> np.ndarray:
    """Return the rarest of each image's classes, or −1 if it has none.

    Samples are drawn by these, so that a rare class is not lost among the common ones.
    """
    members = sparse.csr_array(groups, dtype=float)
    rarity = members.multiply(1 / (1 + members.sum(axis=0))).tocsr()
    return np.where(members.sum(axis=1) > 0, np.ravel(rarity.argmax(axis=1)), -1)
