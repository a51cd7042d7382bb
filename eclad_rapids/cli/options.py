"""Options that several commands take."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from eclad_rapids.cli.command import class_outputs, names, numbers

Data = Annotated[Path, Argument(help="A folder of class folders, or a manifest CSV.")]
RunPath = Annotated[Path, Argument(help="A run's store.")]
Model = Annotated[
    str | None,
    Option(
        help="A timm name, torchvision/NAME or a Hugging Face OWNER/NAME or folder, pretrained "
        "unless --weights is given; or file.py:function."
    ),
]
Weights = Annotated[Path | None, Option(help="A .safetensors file or a PyTorch state dict.")]
MaxPerClass = Annotated[
    int | None, Option(help="Use a seeded draw of this many images per class. Default: all.")
]
ClassMap = Annotated[str | None, Option(help="Each class's output, such as ant=310,bee=309.")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="List unreadable images and go on without them.")
]
Target = Annotated[str, Option(help="What to differentiate: logit or log-prob.")]
Pattern = Annotated[str | None, Option(help="Use only files whose names match, such as '*.jpg'.")]
Size = Annotated[
    str | None, Option(help="The input's side, or HEIGHTxWIDTH. Default: the model's.")
]
Mean = Annotated[str | None, Option(help="Per channel, from 0 to 1. Default: the model's.")]
Std = Annotated[str | None, Option(help="Per channel, from 0 to 1. Default: the model's.")]
IntensityRange = Annotated[
    str | None,
    Option(help="LOW,HIGH: black and white in images of over 8 bits. Default: 0,65535."),
]
Crop = Annotated[
    float | None,
    Option(help="Keep the centre: 0.875 is Resize(256), CenterCrop(224). Default: no crop."),
]
Interpolation = Annotated[
    str | None, Option(help="For resizing images: bilinear, bicubic, nearest or lanczos.")
]
RunModel = Annotated[str | None, Option(help="Needed only if the run's model is your own code.")]
RunWeights = Annotated[Path | None, Option(help="Needed only if the run's have moved.")]
Important = Annotated[str | None, Option(help="The primitives that decide the class, such as 1,2.")]
MaskType = Annotated[str, Option(help="labels, binary or auto.")]
Unmasked = Annotated[
    str | None, Option(help="Classes whose images have no mask files, with commas between.")
]
Device = Annotated[str, Option(help="auto, cpu or cuda.")]
Workers = Annotated[
    int | None,
    Option(
        help="Worker processes to start, one per GPU; 0 works in this process. Default: all GPUs "
        "if there are several, else 0. With --scheduler: how many to wait for."
    ),
]
Scheduler = Annotated[str | None, Option(help="Join a dask cluster, by address or scheduler file.")]
BatchSize = Annotated[int | None, Option(help="Images per pass of the network.")]
Seed = Annotated[int, Option(help="Seeds all that is random.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out holds.")]
NoReport = Annotated[bool, Option("--no-report", help="Write no HTML report.")]
Images = Annotated[Path, Argument(help="Any folder of images, or a manifest CSV.")]
Label = Annotated[
    str | None,
    Option(help="The class to explain, by name or output. Default: each image's most probable."),
]
Steps = Annotated[int, Option(help="Steps of Integrated Gradients.")]


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "size": partial(numbers, "--size", kind=int),
    "mean": partial(numbers, "--mean"),
    "std": partial(numbers, "--std"),
    "intensity_range": partial(numbers, "--intensity-range"),
    "important": partial(numbers, "--important", kind=int),
    "unmasked": lambda text: names(text) or (),
    "layers": names,
    "class_map": class_outputs,
}


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """A command's options as the arguments of the function with the same name."""
    return {k: _PARSERS[k](v) if k in _PARSERS else v for k, v in given.items()}


def for_api(given: Mapping[str, Any], suffix: str = "") -> dict[str, Any]:
    """As `parsed`, for commands that end in a report. Its path is checked before the work."""
    from eclad_rapids.pipeline.output import default_out
    from eclad_rapids.report.pages import check_page_path, default_report_path

    arguments = parsed(given)
    arguments["out"] = arguments["out"] or default_out(arguments["data"], suffix)
    if not arguments.pop("no_report"):
        check_page_path(default_report_path(arguments["out"].absolute()))
    return arguments


def for_run(given: Mapping[str, Any]) -> dict[str, Any]:
    """As `for_api`, for commands that add to a run."""
    from eclad_rapids.report.pages import check_page_path, default_report_path

    arguments = parsed(given)
    if not arguments.pop("no_report"):
        check_page_path(default_report_path(arguments["run"].absolute()))
    return arguments
