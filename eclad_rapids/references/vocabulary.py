"""The words from which things get their names, and the words for the classes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from eclad_rapids._files import read_toml
from eclad_rapids.errors import InputError, require_known

MARKS, SCENERY, PEOPLE, THINGS, FLAWS = GROUPS = ("marks", "scenery", "people", "things", "flaws")
MAX_WORDS, MAX_LENGTH = 2000, 200
BUILT_IN = Path(__file__).with_name("vocabulary.toml")


def read_vocabulary(path: Path) -> dict[str, str]:
    """Return each word of a TOML file with its group."""
    document = read_toml(path, "--vocabulary")
    try:
        require_known(document, GROUPS, "key")
        if not all(isinstance(words, list) for words in document.values()):
            raise InputError('Each key takes a list, as in things = ["a tripod"].')
        found = {phrase(word): group for group, words in document.items() for word in words}
        if not 0 < len(found) <= MAX_WORDS:
            raise InputError(f"It has {len(found):,} words. Give from 1 to {MAX_WORDS:,}.")
    except InputError as error:
        raise InputError(f"Cannot use {path}. {error}") from None
    return found


def phrase(text: object) -> str:
    """Return a user's words on one line, and refuse what the reference could not read."""
    if not isinstance(text, str) or not 0 < len(tidy := " ".join(text.split())) <= MAX_LENGTH:
        raise InputError(f"{text!r:.50} is no text of 1 to {MAX_LENGTH} characters. Correct that.")
    return tidy


def class_words(names: Sequence[str], described: Mapping[str, str]) -> tuple[str, ...]:
    """Return what the reference is told about each class: the user's words, or else its name."""
    from timm.data import ImageNetInfo

    imagenet = ImageNetInfo().label_descriptions(as_dict=True)
    own = (imagenet.get(name, name).partition(",")[0] for name in names)  # less any synonyms
    return tuple(
        described.get(name) or re.sub(r"[_-]+", " ", words)
        for name, words in zip(names, own, strict=True)
    )
