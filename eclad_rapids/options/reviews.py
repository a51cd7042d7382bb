"""The options of `review`, `find` and `write_report`."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from eclad_rapids._files import StrPath
from eclad_rapids.options import shared
from eclad_rapids.options.declaration import Option

DEFAULT_CASES = 200

_Subjects = Sequence[int | str] | None
_REPEATED = list[str] | None  # a flag that may be given several times


@dataclass(frozen=True)
class ReviewOptions:
    """The arguments of `review`."""

    run: shared.FinishedRun
    _: KW_ONLY
    from_: Annotated[
        StrPath | None, Option("A review that the report has saved. The other options follow it.")
    ] = None
    name: Annotated[
        Mapping[int, str] | None,
        Option(
            "Name a concept, as in 3=tag. Repeat it for others.",
            python_help='Names for concepts, such as {3: "tag"}.',
            command_type=_REPEATED,
        ),
    ] = None
    merge: Annotated[
        Sequence[int | str] | Sequence[Sequence[int | str]] | None,
        Option(
            "Merge concepts into the first of them, as in 3,5. Repeat it for other groups.",
            python_help="Concepts to merge into the first of them, such as [3, 5], or a list of "
            "such groups.",
            command_type=_REPEATED,
        ),
    ] = None
    separate: Annotated[
        _Subjects,
        Option("Concepts to take out of their merges.", command_type=_REPEATED),
    ] = None
    expected: Annotated[
        _Subjects,
        Option(
            "The concepts and findings that the model may go by, as in 1,frame.",
            python_help='The concepts and findings that the model may go by, such as [1, "frame"].',
            command_type=_REPEATED,
        ),
    ] = None
    unexpected: Annotated[
        _Subjects, Option("Those that it should not go by.", command_type=_REPEATED)
    ] = None
    settle: Annotated[
        bool,
        Option(
            "Let these judgements replace other people's. Otherwise both are kept, and "
            "unexpected holds."
        ),
    ] = False
    note: Annotated[
        Mapping[int | str, str] | None,
        Option(
            "Add a note, as in 3=TEXT, frame=TEXT or run=TEXT. Repeat it for others.",
            python_help='Notes, each under a concept, a finding or "run".',
            command_type=_REPEATED,
        ),
    ] = None
    clear: Annotated[
        _Subjects,
        Option(
            "Concepts and findings from which to remove everyone's names, judgements and notes.",
            command_type=_REPEATED,
        ),
    ] = None
    reviewer: Annotated[
        str | None,
        Option("Who decides, as the report will say. Default: the name in the file, or else none."),
    ] = None
    undo: Annotated[bool, Option("Take back the last change to the review.")] = False


@dataclass(frozen=True, kw_only=True)
class FindOptions(shared.WorkerOptions):
    """The arguments of `Run.find`."""

    concept: Annotated[
        int | str | None,
        Option(
            "Only images that hold this concept, by its number or name, or this thing, by its "
            "cause's id. Its largest come first."
        ),
    ] = None
    class_: Annotated[str | None, Option("Only images of this class.")] = None
    predicted: Annotated[str | None, Option("Only images that the model gives this class.")] = None
    split: Annotated[str | None, Option("Only images of this split of the manifest.")] = None
    wrong: Annotated[bool, Option("Only images that the model gets wrong.")] = False
    missed: Annotated[bool, Option("Only images with a true box that the model misses.")] = False
    false_alarms: Annotated[bool, Option("Only images with a detection of no true box.")] = False
    min_confidence: Annotated[
        float | None, Option("Only answers with at least this probability.", low=0, high=1)
    ] = None
    max_confidence: Annotated[
        float | None, Option("Only answers with at most this probability.", low=0, high=1)
    ] = None
    limit: Annotated[int | None, Option("Only this many, from the top.", low=1)] = None
    out: Annotated[
        StrPath | None,
        Option("Write the table to this CSV file. For image files, it is a manifest."),
    ] = None
    save_masks: Annotated[
        StrPath | None, Option("Write the masks of --concept into this folder, as PNG files.")
    ] = None
    save_coco: Annotated[
        StrPath | None,
        Option("Write the masks of --concept, or else of all concepts, to this COCO JSON file."),
    ] = None
    overwrite: Annotated[bool, Option("Replace files that exist.")] = False
    text: Annotated[
        str | None, Option('Put first the images that these words fit best, such as "a ruler".')
    ] = None
    references: shared.ReferenceChoice = "auto"
    data: shared.DataOfRun = None


@dataclass(frozen=True)
class _OfRun:
    run: shared.FinishedRun


@dataclass(frozen=True)
class FindInRunOptions(_OfRun, FindOptions):
    """The arguments of `find`."""
