"""Showing users' text on a terminal, whatever it holds and whatever the terminal can encode."""

import re
from typing import TextIO

# Control characters, marks that reorder text, line separators, and bytes that were never UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\u2028\u2029\ud800-\udfff]")
_ASCII_FORMS = str.maketrans("“”×–−", '""x--')


def escaped(character: str) -> str:
    return character.encode("unicode_escape").decode()


def printable(text: str) -> str:
    """Escape the characters that would move the cursor, recolour or reorder the text."""
    return _UNSAFE.sub(lambda found: escaped(found[0]), text)


def show(text: str, stream: TextIO) -> None:
    """Print lines of text, with ASCII's punctuation unless the stream takes Unicode."""
    text = "\n".join(map(printable, text.split("\n")))
    if not (stream.encoding or "utf-8").lower().startswith("utf"):
        text = text.translate(_ASCII_FORMS)
    print(text, file=stream, flush=True)
