"""The options of `repair` and `compare`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Literal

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
            "The concepts and aspects that the model should ignore, as in 3,frame.",
            python_help='The concepts and aspects to ignore, as in [3, "frame"].',
            command_type=list[str] | None,
        ),
    ] = None
    flagged: Annotated[
        bool, Option("Remove all that the audit calls a shortcut or the review calls unexpected.")
    ] = False
    train: Annotated[
        "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]] | None",
        Option(
            "The labelled images to fine-tune on. Needed unless the run's own are known to be "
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
    carry_review: Annotated[
        bool,
        Option(
            "Add the run's review to the fresh check, where the cause and the class are the same."
        ),
    ] = False
    last_layer: Annotated[
        bool, Option("Fine-tune the last layer alone, which is quicker and often weaker.")
    ] = False
    steps: Annotated[
        int | None,
        Option("The steps at each learning rate. Default: two passes, within 60 and 2,000.", low=1),
    ] = None
    learning_rate: Annotated[
        float | None,
        Option(
            "How far one step may move each weight, as a share of its layer's typical weight. "
            "Default: 0.0015, or 0.1 with --last-layer, and then higher if that is too little.",
            low=1e-6,
            high=10,
        ),
    ] = None
    batch_size: Annotated[int, Option("Images per step.", low=2)] = 24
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
