"""Labels that are more than one class for each image: several names, or numbers."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import sparse

from eclad_rapids._numbers import as_numbers, doubtful_number
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.sources.source import Source

_FLAGS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_SEPARATOR = re.compile(r"[|;,]")


def names_in(label: str) -> list[str]:
    """Split a label such as "Effusion|Mass" into its names. An empty label has none."""
    names = (name.strip(" []'\"") for name in _SEPARATOR.split(label))  # as pandas writes a list
    return list(dict.fromkeys(filter(None, names)))


def with_lists_understood(images: Source, known: Collection[str], n_outputs: int) -> Source:
    """Read a manifest's labels in the ways that only the model's outputs can justify.

    Spaces may separate names, and a cell may hold a 0 or 1 for each output. `known` are the
    outputs' names, if they have any.
    """
    labels = images.class_names
    if images.columns is None or images.labels is not None or set(labels) <= {"", *known}:
        return images
    words = [re.findall(r"[^\s|;,\[\]'\"]+", label) for label in labels]
    if (flags := _flags_in(words, n_outputs)) is not None:
        titles = tuple(f"output {k}" for k in range(n_outputs))
        return replace(images, labels=flags[images.classes], label_names=titles)
    names = {word for each in words for word in each}
    has_separators = any(map(_SEPARATOR.search, labels)) or numbers_of(labels) is not None
    if has_separators or max(map(len, words)) < 2:
        return images
    fits = names <= set(known) if known else len(names) == n_outputs != len(set(labels) - {""})
    if not (fits or all(map(str.isdecimal, names))):
        return images
    log.info("Taking spaces to separate the labels in a cell")
    return replace(images, class_names=tuple("|".join(each) for each in words))


def _flags_in(words: list[list[str]], n_outputs: int) -> np.ndarray | None:
    """Return (label, output) numbers, if each label is a 0 or a 1 for every output."""
    if n_outputs < 2 or {len(each) for each in words} != {n_outputs}:
        return None
    flags = as_numbers(pd.Series([word for each in words for word in each], dtype=str))
    return flags.to_numpy().reshape(-1, n_outputs) if flags.isin((0, 1)).all() else None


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


def are_mostly_numbers(labels: tuple[str, ...]) -> bool:
    return bool(as_numbers(pd.Series(labels, dtype=str)).notna().mean() > 0.5)


def are_measurements(images: Source) -> bool:
    """Say whether a manifest's labels are numbers, of which some are not whole."""
    numbers = numbers_of(images.class_names)
    if images.columns is None or numbers is None:
        return False
    return bool((numbers % 1).any() or doubtful_number(pd.Series(images.class_names, dtype=str)))


def name_table(images: Source) -> pd.DataFrame:
    """Return a column of ones and zeros for each name that the images' labels list."""
    listed = [names_in(label) for label in images.class_names]
    names = {name for each in listed for name in each}
    titles = sorted(names, key=int if all(map(str.isdecimal, names)) else str)
    of_labels = np.array([[title in each for title in titles] for each in listed], float)
    return pd.DataFrame(of_labels[images.classes], columns=titles)


def label_numbers(cells: pd.Series) -> pd.Series:
    """Read a column of labels as numbers. True and yes are 1, and other text is NaN."""
    if (doubtful := doubtful_number(cells)) is not None:
        raise InputError(
            f"The label {doubtful} could have thousands or decimals, and the others in its column "
            "do not show which. Save it with no separator of thousands, and with a decimal point."
        )
    return as_numbers(cells.str.lower().replace(_FLAGS))


def are_flags(labels: Collection[str]) -> bool:
    """Say whether all labels are 0 or 1, or words for those."""
    return bool(
        as_numbers(pd.Series(list(labels), dtype=str).str.lower().replace(_FLAGS))
        .isin((0, 1))
        .all()
    )


def number_table(images: Source, title: str) -> pd.DataFrame:
    """Return the images' single labels as a column of numbers, with NaN for a blank."""
    cells = pd.Series(images.class_names, dtype=str)
    if len(words := cells[(numbers := label_numbers(cells)).isna() & (cells != "")]):
        raise InputError(
            f"The labels {some_of(map(repr, words))} are not numbers, and "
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
