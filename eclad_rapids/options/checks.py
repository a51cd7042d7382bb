"""The options of `validate`, `audit` and `check`."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from eclad_rapids._files import StrPath
from eclad_rapids.options import shared
from eclad_rapids.options.choices import MethodName
from eclad_rapids.options.declaration import Option, declarations
from eclad_rapids.options.extraction import RunOptions

CHECK_SUFFIX = "-check"  # of the default store's name
DATA_SUFFIX = "-data"


@dataclass(frozen=True)
class ValidateOptions(shared.MaskOptions, shared.WorkerOptions):
    """The arguments of `validate`."""

    run: shared.FinishedRun
    masks: Annotated[
        StrPath | None,
        Option(
            "The folder of masks. Default: components or ground_truth beside the data, or else "
            "the data's own folder."
        ),
    ] = None
    _: KW_ONLY
    max_per_class: shared.MaxPerClass = None
    threshold: Annotated[
        float | None,
        Option(
            "The summed distance (DST) below which a concept can be aligned. Default: 1,000,000 "
            "at 224 px, scaled to the input's size."
        ),
    ] = None
    threshold_pixels: Annotated[
        float | None,
        Option("The same limit for the distance in pixels. Default: a tenth of the diagonal."),
    ] = None


_Masks = Annotated[
    StrPath | None,
    Option(
        "Masks that mark where the evidence should be, for some or all images: a folder, or YOLO, "
        "COCO or VOC annotations. Default: the last audit's, the data's own boxes, or else "
        "components or ground_truth beside the data."
    ),
]
_Seeds = Annotated[
    int, Option("How many extractions with other seeds to compare the concepts with.", low=0)
]


@dataclass(frozen=True, kw_only=True)
class AuditChoices(shared.MaskOptions):
    """The options that `audit` and `check` share."""

    fail_on: Annotated[
        Literal["shortcut", "doubt"] | None,
        Option(
            "Exit with 1 if the verdict is this or worse, or if the tests cannot rule that out.",
            python_help="Set `Audit.failed` if the verdict is this or worse, or if the tests "
            "cannot rule that out.",
        ),
    ] = None
    policy: Annotated[
        StrPath | None,
        Option(
            "A TOML file with your own limits, floors, expected causes and gate. Default: that of "
            "the store's last audit."
        ),
    ] = None
    references: shared.ReferenceChoice = "auto"
    describe: Annotated[
        Mapping[str, str] | None,
        Option(
            'Better words for classes than their names, as in def="a casting with a defect",...',
            python_help='Better words for classes than their names, such as {"def": "a casting '
            'with a defect"}.',
        ),
    ] = None
    vocabulary: Annotated[
        StrPath | None, Option("A TOML file with more words to name things by.")
    ] = None
    suspect: Annotated[
        Mapping[str, StrPath | Callable[..., Any]] | None,
        Option(
            "A thing to find and test: NAME=overlay.png, NAME=masks/ or NAME=edits.py:function. "
            "Repeat it for others. NAME= drops one of the last audit's.",
            python_help="Things to find and test, by name. Each is an overlay's file, a folder of "
            "masks, or a function that edits a PIL image. An empty text drops one of the last "
            "audit's.",
            command_type=list[str] | None,
        ),
    ] = None
    ignore_masks: Annotated[
        bool, Option("Use no masks, not even the last audit's or those beside the data.")
    ] = False
    margin: Annotated[
        float | None,
        Option(
            "Input pixels around a mask that count as inside. Default: a tenth of the diagonal.",
            low=0,
            high=10**6,
        ),
    ] = None
    fail_above: Annotated[
        float | None,
        Option(
            "Exit with 1 if more than this share of a class's evidence lies outside the masks.",
            python_help="Set `Audit.failed` if more than this share of a class's evidence lies "
            "outside the masks.",
            low=0,
            high=0.999,
            title="--fail-above, a share,",
        ),
    ] = None
    group: Annotated[
        str | None,
        Option(
            "A manifest's column, such as lot or patient, whose images are resampled together. "
            "Default: the last audit's. An empty name means none."
        ),
    ] = None


@dataclass(frozen=True)
class AuditOptions(shared.OriginOptions, AuditChoices, shared.WorkerOptions):
    """The arguments of `audit`."""

    run: shared.FinishedRun
    masks: _Masks = None
    _: KW_ONLY
    seeds: _Seeds = 3
    max_per_class: Annotated[
        int | None,
        Option("Run the model on this many images per class. Default: about 200 in all.", low=1),
    ] = None
    batch_size: shared.BatchSize = None


@dataclass(frozen=True, kw_only=True)
class CheckOptions(AuditChoices, RunOptions):
    """The arguments of `check`."""

    masks: _Masks = None
    out: Annotated[
        StrPath | None, Option("The store to write. Default: stores/<DATA>-check.zarr.")
    ] = None
    method: Annotated[MethodName, Option("The method of finding concepts.")] = "evidence"
    seeds: _Seeds = 0


def _as_in_check(name: str) -> Any:
    """Return an option's annotation, so that two commands describe it alike."""
    declared = declarations(CheckOptions)[name]
    return Annotated[declared.type, declared.option]


@dataclass(frozen=True)
class CheckDataOptions(shared.SampleOptions, shared.WorkerOptions):
    """The arguments of `check_data`."""

    data: shared.Data
    _: KW_ONLY
    out: Annotated[
        StrPath | None, Option("The store to write. Default: stores/<DATA>-data.zarr.")
    ] = None
    fail_on: Annotated[
        Literal["doubt"] | None,
        Option(
            "Exit with 1 if there is a doubt, or if the tests cannot rule that out.",
            python_help="Set `Audit.failed` if there is a doubt, or if the tests cannot rule that "
            "out.",
        ),
    ] = None
    task: Annotated[
        Literal["classification", "multilabel", "regression"] | None,
        Option("What kind of labels the images have. Default: inferred."),
    ] = None
    group: Annotated[
        str | None,
        Option("A manifest's column, such as lot or patient, that should not span two splits."),
    ] = None
    targets: _as_in_check("targets") = None  # type: ignore[valid-type]
    intensity_range: _as_in_check("intensity_range") = None  # type: ignore[valid-type]
    skip_unreadable: _as_in_check("skip_unreadable") = False  # type: ignore[valid-type]
    policy: _as_in_check("policy") = None  # type: ignore[valid-type]
    describe: _as_in_check("describe") = None  # type: ignore[valid-type]
    vocabulary: _as_in_check("vocabulary") = None  # type: ignore[valid-type]
    references: shared.ReferenceChoice = "auto"
    pattern: shared.Pattern = None
    overwrite: shared.Overwrite = False
