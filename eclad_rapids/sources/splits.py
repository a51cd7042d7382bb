"""Telling a dataset's splits, such as train and test, from its classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd

from eclad_rapids.errors import InputError, some_of

_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_OF_ANY_SPLIT = {"fold", "split"}
_SPLIT_WORDS = {*_SPLITS, *_OF_ANY_SPLIT, "dev", "eval", "evaluation", "holdout", "trainval"}
_VALIDATION = {"val", "valid", "validation", "dev"}
_SPLIT_NAME = re.compile(rf"({'|'.join(_SPLIT_WORDS - _OF_ANY_SPLIT)})[ _-]?(set)?\d*", re.I)
_SPLIT_TITLE = re.compile(
    r"(.*[ _-])?(split|(sub|data)?set|partition|usage|phase|stage|fold)s?", re.I
)
_MAX_SPLITS = 50
_FLAGS = {"0", "1", "true", "false", "yes", "no"}


def top_folder(name: str) -> str:
    """Return the first folder of a relative path, or "" for a file that is in none."""
    return name.partition("/")[0] if "/" in name else ""


def _words(name: str) -> set[str]:
    return {word.lower().removesuffix("set") for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}


def _split_words(name: str) -> set[str]:
    """Return the words in a name that suggest a split, such as "train" in "TrainSet"."""
    return _SPLIT_WORDS & _words(name)


def split_in_name(name: str) -> str:
    """Return the split that a file such as `train-00007.tar` is named for, or else ""."""
    words = _split_words(name) - _OF_ANY_SPLIT
    return words.pop() if len(words) == 1 else ""


def is_training_folder(path: Path) -> bool:
    """Say whether a folder of classes is named as a training split, and as no other."""
    words = _split_words(path.name)
    return is_training_split(path.name) and all(word.startswith("train") for word in words)


def is_test_folder(path: Path) -> bool:
    """Say whether a folder of classes is named as a split that is not for training."""
    return bool(_split_words(path.name) - _OF_ANY_SPLIT) and not is_training_split(path.name)


def is_training_split(name: str) -> bool:
    """Say whether a split is for training, as "train_2" is and "non-train" or "train_eval" not."""
    others = _words(name) & (_SPLIT_WORDS - _VALIDATION - _OF_ANY_SPLIT | {"no", "non", "not"})
    return bool(others) and all(word.startswith("train") for word in others)


def in_training_split(splits: pd.Series) -> np.ndarray:
    return splits.isin(filter(is_training_split, splits.unique())).to_numpy()


def is_validation_split(name: str) -> bool:
    return not is_training_split(name) and bool(_split_words(name) & _VALIDATION)


def split_column(columns: pd.DataFrame) -> pd.Series | None:
    """Return a manifest's column `split`, or else one that holds the names of splits.

    "Train" and "train" are one split.
    """

    def names_splits(cells: pd.Series) -> bool:
        names = set(cells.unique()) - {""}
        if not 0 < len(names) <= _MAX_SPLITS:
            return False
        if not any(map(is_training_split, names)):
            return all(map(_SPLIT_NAME.fullmatch, names))
        # "train" alone proves little, since it could stand beside "car" and "bus".
        return bool(_SPLIT_TITLE.fullmatch(str(cells.name))) or all(map(_split_words, names))

    titled = (cells for title, cells in columns.items() if str(title).lower() == "split")
    others = (cells for _, cells in columns.items() if names_splits(cells))
    if (cells := next(chain(titled, others), None)) is None:
        return None
    return cells.groupby(cells.str.normalize("NFKC").str.casefold()).transform("first")


def refuse_unnamed_splits(
    names: Sequence[str], class_names: Sequence[str], columns: pd.DataFrame
) -> None:
    """Refuse to train on all images, if their folders or a column of flags seem to divide them."""
    remedy = (
        "List them in a manifest with a column “split”, which has “train” in the rows for that."
    )
    folders = {part for name in names for part in name.split("/")[:-1]} - set(class_names)
    splits = sorted(filter(_SPLIT_NAME.fullmatch, folders))
    if len(set(map(is_training_split, splits))) > 1:
        raise InputError(
            f"The images lie in the folders {some_of(splits)}, so not all may be for training. "
            f"{remedy}"
        )
    for title, cells in columns.items():
        is_named = _SPLIT_NAME.fullmatch(re.sub(r"(?i)^(is|in|for)[ _-]?", "", str(title)))
        if is_named and cells.nunique() > 1 and set(cells.str.lower()) <= _FLAGS | {""}:
            raise InputError(
                f"The column {title} may mark images that are not for training. {remedy}"
            )


def _subfolders(names: Sequence[str]) -> dict[str, set[str]]:
    """Map each top folder to its subfolders. An empty name stands for images directly in it."""
    found = defaultdict(set)
    for name in names:
        top, *rest = name.split("/")
        if rest:
            found[top].add(rest[0] if len(rest) > 1 else "")
    return found


def refuse_splits(root: Path, folders: Sequence[str], names: Sequence[str]) -> None:
    """Refuse folders whose names show them to be splits. `names` are the images below them."""
    inside = _subfolders(names)
    nested = [name for name in folders if inside[name] - {""}]
    named_as_split = [name for name in folders if name.lower() in _SPLITS]
    with_split_word = [name for name in folders if _split_words(name)]
    # One such word proves little, as the classes "freight_train" and "test_tube" show.
    are_splits = len(with_split_word) == len(folders) > 1 and (
        len(set.intersection(*(inside[name] for name in folders)) - {""}) > 1
        or len({frozenset(_split_words(name)) for name in with_split_word}) > 1
    )
    if are_splits or len(named_as_split) > 1 or set(named_as_split) & set(nested):
        parts = [name for name in with_split_word if name in nested] or with_split_word
        likely = min(parts, key=lambda name: "train" not in name.lower())
        raise InputError(
            f"{root} holds {some_of(folders)}, which look like parts of a dataset and not like "
            f"classes. You probably mean {root / likely}. If they are classes, list the images in "
            "a manifest."
        )


def splits_warning(root: Path, names: Sequence[str]) -> str | None:
    """Return a warning if every folder holds the same subfolders, as splits of any name do."""
    inside = _subfolders(names)
    first = min(inside)
    shared = set.intersection(*inside.values())
    if len(shared) < 2 or any("" in subfolders for subfolders in inside.values()):
        return None
    return (
        f"{some_of(inside)} in {root} are taken for classes, but each holds the folders "
        f"{some_of(sorted(shared))}, as the splits of a dataset do. If those are the classes, you "
        f"probably mean {root / first}."
    )
