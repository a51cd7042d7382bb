"""The options of `consistency` and `fairness`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from eclad_rapids._files import StrPath
from eclad_rapids.options import shared
from eclad_rapids.options.declaration import Option


@dataclass(frozen=True)
class ScoreOptions(shared.DataOptions, shared.WorkerOptions):
    """The arguments that both scores take."""

    model: shared.Model
    data: shared.UnlabelledData
    _: KW_ONLY
    out: Annotated[
        StrPath | None, Option("The store to write. Default: stores/<DATA>-<COMMAND>.zarr.")
    ] = None
    label: Annotated[
        str | int | None,
        Option("The class to explain, by name or output. Default: each image's most probable."),
    ] = None
    steps: Annotated[int, Option("The steps of Integrated Gradients.", low=2, high=10_000)] = 50
    target: shared.Target = "logit"
    batch_size: shared.BatchSize = None
    overwrite: shared.Overwrite = False


@dataclass(frozen=True, kw_only=True)
class ConsistencyOptions(ScoreOptions):
    """The arguments of `consistency`."""

    weights: Annotated[
        StrPath | Sequence[StrPath] | None,
        Option(
            "A .safetensors file or a PyTorch checkpoint. Repeat it to compare several.",
            python_help="A .safetensors file or a PyTorch checkpoint, or several to compare.",
        ),
    ] = None
    signed: Annotated[bool, Option("Compare the maps with their signs, not their magnitudes.")] = (
        False
    )


@dataclass(frozen=True)
class FairnessOptions(ScoreOptions):
    """The arguments of `fairness`."""

    concepts: Annotated[
        StrPath, Option("A folder with one subfolder of examples per concept, or a manifest CSV.")
    ]
    _: KW_ONLY
    weights: shared.Weights = None
    layers: Annotated[
        Sequence[str] | str | None,
        Option("The layers to score. Default: the convolutions of the last block."),
    ] = None
    attribution: Annotated[
        Literal["gradient", "integrated-gradients"],
        Option("How a layer's effect on the output is measured."),
    ] = "gradient"
    fail_beyond: Annotated[
        float | None,
        Option(
            "Exit with 1 if a pair of concepts leans further than this from 0.5, or cannot be "
            "tested.",
            python_help="Set `Fairness.failed` if a pair leans further than this from 0.5.",
            low=0,
            high=0.499,
            title="--fail-beyond, a distance from 0.5,",
        ),
    ] = None
