"""Options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from eclad_rapids.cli.running import numbers

Data = Annotated[Path, Argument(help="A folder with one subfolder of images per class.")]
RunPath = Annotated[Path, Argument(help="A run's store.")]
Model = Annotated[
    str | None,
    Option(help="A timm name, pretrained unless --weights is given, or file.py:function."),
]
Weights = Annotated[Path | None, Option(help="A .safetensors file or a PyTorch state dict.")]
MaxPerClass = Annotated[
    int | None, Option(help="Use a seeded draw of this many images per class. Default: all.")
]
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


def preprocessing(
    size: str | None, mean: str | None, std: str | None, intensity_range: str | None
) -> dict[str, Any]:
    return {
        "size": numbers("--size", size, int),
        "mean": numbers("--mean", mean),
        "std": numbers("--std", std),
        "intensity_range": numbers("--intensity-range", intensity_range),
    }
