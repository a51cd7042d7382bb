"""What messages and pages call a task's classes and experiments, by default a classifier's."""

from typing import NamedTuple


class Words(NamedTuple):
    """Holds phrases. A task replaces those that do not suit it."""

    noun: str = "class"
    nouns: str = "classes"
    odds: str = "log-odds"
    confidence: str | None = "Confidence"
    outcomes: tuple[tuple[str, str, str], ...] = (  # each with a page's mark and filter
        ("wrong", "✗ Wrong", "Wrong"),
        ("unsure", "? Unsure", "Right but unsure"),
        ("right", "✓ Right", "Right and sure"),
    )

    # An experiment exchanges something between two images, beside a sham.
    between: str = "between classes"
    within: str = "within a class"
    answer: str = "class"
    donors: str = "to which it gives one other class"
    pasted_into: str = "of another class"
    remark: str = ""  # on what counts as a flip
    aspect_captions: tuple[str, ...] = (  # of a pair's variants; {} is the aspect
        *("An image", "With another class's {}", "Sham: with its own class's"),
        *("An image of another class", "With the first class's {}", "Sham: with its own class's"),
    )
    paste_captions: tuple[str, ...] = (
        "Another class",
        "Pasted in",
        "Sham: pasted from its own class",
    )

    predicted: tuple[str, str] = ("class", "the classes")  # by a property of the files
    marked: str = "your masks mark"
    no_artefact: str = (
        "is a small thing that is always in one place, lies at the edge, or has nearly the same "
        "pixels each time"
    )
