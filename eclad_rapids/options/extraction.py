"""The options of `extract` and `explain`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from eclad_rapids._files import StrPath
from eclad_rapids.options import shared
from eclad_rapids.options.choices import MAX_CONCEPTS, MethodName
from eclad_rapids.options.declaration import Option


@dataclass(frozen=True, kw_only=True)
class MethodOptions(shared.SampleOptions):
    """The options that decide how concepts are found. A run's store records each of them.

    A new one needs `Option(before=...)`, which says what the runs in older stores did.
    """

    method: Annotated[MethodName, Option("The method of finding concepts.")] = "eclad"
    target: shared.Target = "logit"
    upsample: Annotated[
        Literal["nearest", "bilinear", "bicubic"],
        Option("How each layer's activations are enlarged to the size of the input."),
    ] = "bilinear"
    align_corners: Annotated[
        bool, Option("Upsample with the corners aligned, as the code of ECLAD's authors does.")
    ] = False
    standardize: Annotated[bool, Option("Give each channel unit variance for clustering.")] = False
    focus: Annotated[
        bool, Option("Look for small things, such as defects, in the fine layers.")
    ] = False
    clusterer: Annotated[
        Literal["kmeans", "minibatch"],
        Option("Exact k-means, or the mini-batch k-means of the ECLAD paper."),
    ] = "kmeans"
    max_passes: Annotated[int, Option("The most k-means passes over every pixel.", low=0)] = 5
    descriptors: Annotated[
        Literal["auto", "store", "recompute"],
        Option(
            "Keep activations and gradients in the store, or recompute them and save disk. auto "
            "stores them on a CPU. A GPU never reads them back."
        ),
    ] = "auto"
    scoring: Annotated[
        Literal["auto", "backward", "forward"],
        Option("Score by a backward pass per class, or by a forward-mode pass per concept."),
    ] = "auto"
    precision: Annotated[
        Literal["auto", "fp32", "tf32", "bf16"],
        Option("The network's number format. auto is tf32 on a GPU that has it, else fp32."),
    ] = "auto"
    jpeg_decoder: Annotated[
        Literal["host", "device"],
        Option(
            "Decode and resize JPEG files on the CPU (host) or the GPU (device).", before="host"
        ),
    ] = "host"
    retrain: Annotated[
        bool, Option("Let ConceptSHAP retrain its decoder for each subset of the concepts.")
    ] = False


@dataclass(frozen=True)
class RunOptions(MethodOptions, shared.TaskOptions, shared.DataOptions, shared.WorkerOptions):
    """The arguments that `extract` and `check` share, from which a run is made."""

    model: shared.Model
    data: shared.Data
    _: KW_ONLY
    out: Annotated[StrPath | None, Option("The store to write. Default: stores/<DATA>.zarr.")] = (
        None
    )
    weights: shared.Weights = None
    layers: Annotated[
        Sequence[str] | str | None,
        Option("The layers to read, as `eclad layers` names them. Default: chosen for the model."),
    ] = None
    n_concepts: Annotated[
        int | None,
        Option(
            "How many concepts to find. Default: 10. The evidence method chooses the number from "
            "the data, and ACE takes 25 clusters per class.",
            low=1,
            high=MAX_CONCEPTS,
        ),
    ] = None
    batch_size: shared.BatchSize = None
    cache_size: Annotated[
        float | None,
        Option(
            "The GB that each worker keeps between passes. Default: up to 1, or half of a GPU.",
            low=0,
            high=10**6,
        ),
    ] = None
    overwrite: shared.Overwrite = False


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(RunOptions):
    """The arguments of `extract`."""

    test_concepts: Annotated[
        bool, Option("Test the first concepts by experiment, on a bounded sample of the images.")
    ] = True


@dataclass(frozen=True)
class ExplainOptions(shared.DeviceOptions):
    """The arguments of `Run.explain`."""

    model: shared.ModelOfRun
    images: shared.NewImages
    _: KW_ONLY
    weights: shared.WeightsOfRun = None
    pattern: shared.Pattern = None
    transform: shared.TransformOfRun = None
    novel_beyond: Annotated[
        float,
        Option(
            "Mark a pixel as novel beyond this many radii from its concept. inf marks none.", low=1
        ),
    ] = 1.25
    batch_size: shared.BatchSize = None
