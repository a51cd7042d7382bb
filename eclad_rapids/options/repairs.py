"""The options of `repair` and `compare`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import eclad_rapids
from eclad_rapids._files import StrPath
from eclad_rapids._lazy import torch
from eclad_rapids.options import shared
from eclad_rapids.options.declaration import Option


@dataclass(frozen=True)
class RepairOptions(shared.OriginOptions, shared.WorkerOptions):
    """The arguments of `repair`."""

    run: shared.FinishedRun
    _: KW_ONLY
    out: Annotated[
        StrPath,
        Option("The weights to write: a .safetensors file, or a PyTorch checkpoint such as .pt."),
    ]
    remove: Annotated[
        Sequence[int | str] | int | str | None,
        Option(
            "The ids of the causes that the model should ignore, as in 3,frame,part-forest:cat.",
            python_help='The ids of the causes to ignore, as in [3, "frame", "part-forest:cat"].',
            command_type=list[str] | None,
        ),
    ] = None
    flagged: Annotated[
        bool, Option("Remove all that the audit calls a shortcut or the review calls unexpected.")
    ] = False
    train: Annotated[
        "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]] | None",
        Option(
            "The labelled images to learn from. Needed unless the run's own are known to be "
            "for training.",
            command_type=Path | None,
        ),
    ] = None
    test: Annotated[
        "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]] | None",
        Option(
            "The labelled images for the proof. Default: a manifest's other splits, or else a "
            "fifth of the images, which is held out.",
            command_type=Path | None,
        ),
    ] = None
    pattern: Annotated[
        str | None, Option("Use only those files of --train and --test whose names match.")
    ] = None
    group: Annotated[
        str | None,
        Option(
            "A manifest's column, such as lot or patient, whose images are held out together. "
            "Default: the audit's. An empty name means none."
        ),
    ] = None
    policy: Annotated[
        StrPath | None,
        Option("A TOML file with your own limits and floors. Default: the audit's."),
    ] = None
    references: shared.ReferenceChoice = "auto"
    suspect: Annotated[
        Mapping[str, StrPath | Callable[..., Any]] | None,
        Option(
            "One of the audit's suspects again, as in NAME=edits.py:function, since a store runs "
            "no code.",
            python_help="The audit's suspects that are functions, since a store runs no code.",
            command_type=list[str] | None,
        ),
    ] = None
    carry_review: Annotated[
        bool,
        Option(
            "Add the run's review to the fresh check, where the cause and the class are the same."
        ),
    ] = False
    last_layer: Annotated[
        bool, Option("Change the last layer alone, which is quicker and often weaker.")
    ] = False
    steps: Annotated[
        int | None,
        Option(
            "Fine-tune for this many steps at each learning rate, and try no cheaper method. "
            "Default: two passes, within 60 and 2,000.",
            low=1,
        ),
    ] = None
    learning_rate: Annotated[
        float | None,
        Option(
            "How far one step may move each weight, as a share of its layer's typical weight. "
            "If you give it, no cheaper method is tried. Default: 0.004, or 0.1 with --last-layer, "
            "and then higher if that is too little.",
            low=1e-6,
            high=10,
        ),
    ] = None
    batch_size: Annotated[int, Option("Images per step, on all workers together.", low=2)] = 24
    seed: shared.Seed = 0
    overwrite: shared.Overwrite = False


@dataclass(frozen=True)
class CompareOptions:
    """The arguments of `compare`."""

    run_a: Annotated[
        "eclad_rapids.Run | StrPath",
        Option(
            "The store of the earlier run.",
            python_help="The earlier run, or the path of its store.",
            is_argument=True,
            command_type=Path,
        ),
    ]
    run_b: Annotated[
        "eclad_rapids.Run | StrPath",
        Option(
            "The store of the later run.",
            python_help="The later run, or the path of its store.",
            is_argument=True,
            command_type=Path,
        ),
    ]
    more_runs: Annotated[
        "Sequence[eclad_rapids.Run | StrPath] | None",
        Option(
            "The stores of further runs, for the table of causes.",
            python_help="Further runs, or the paths of their stores, for the table of causes.",
            is_argument=True,
            command_type=list[Path] | None,
        ),
    ] = None
    _: KW_ONLY
    out: Annotated[
        StrPath | None,
        Option("The folder for the page and the JSON file. Default: stores/<RUN_A>-vs-<RUN_B>."),
    ] = None
    fail_on: Annotated[
        Literal["worse"] | None,
        Option(
            "Exit with 1 if the later run is worse in any way, or if that cannot be ruled out.",
            python_help="Set `Comparison.failed` if the later run is worse in any way, or if that "
            "cannot be ruled out.",
        ),
    ] = None
    carry_review: Annotated[
        bool,
        Option(
            "First add the earlier run's review to the later run's store, wherever the cause and "
            "the class are the same.",
            has_opposite=True,
        ),
    ] = False
