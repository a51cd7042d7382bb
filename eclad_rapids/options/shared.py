"""The options that several commands take.

Types that are slow to import are written as strings. They are looked up in this module.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import eclad_rapids
from eclad_rapids._files import StrPath
from eclad_rapids._lazy import Image, distributed, np, torch
from eclad_rapids.options.choices import DeviceName, Interpolation, TaskName
from eclad_rapids.options.declaration import Option, declarations

Model = Annotated[
    "torch.nn.Module | str | None",
    Option(
        "A timm name, torchvision/NAME, or a Hugging Face OWNER/NAME or folder, pretrained unless "
        "--weights is given; file.py:function; or a file of ONNX, torch.export or Ultralytics.",
        python_help="A module, which is copied and so left as it is, or a name as for "
        "`load_model`. With None, --weights must be a file from `train`.",
        command_type=str | None,
    ),
]
Weights = Annotated[StrPath | None, Option("A .safetensors file or a PyTorch checkpoint.")]
Data = Annotated[
    "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]]",
    Option(
        "A folder with one subfolder of images per class, a folder of unlabelled images, a "
        "manifest CSV, tar shards, Parquet, or YOLO, COCO or VOC annotations. It may be a URL.",
        python_help="A folder with one subfolder of images per class, a folder of unlabelled "
        "images, a manifest CSV, tar shards, Parquet, or YOLO, COCO or VOC annotations, by path "
        "or URL; or a Dataset of images or of (image, label) pairs.",
        is_argument=True,
        command_type=Path,
    ),
]
UnlabelledData = Annotated[
    "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]]",
    Option(
        "Any folder of images, or a manifest CSV.",
        python_help="Any folder of images, a manifest CSV, or a Dataset of (image, label) pairs.",
        is_argument=True,
        command_type=Path,
    ),
]
Transform = Annotated[
    "Callable[[Image.Image], torch.Tensor] | None",
    Option(
        "Turns a PIL image into the model's input, in place of all other preprocessing. It must "
        "not be random.",
        python_only=True,
    ),
]
Pattern = Annotated[str | None, Option("Use only the files whose names match, such as '*.jpg'.")]
Target = Annotated[
    Literal["logit", "log-prob"],
    Option("The class score to differentiate: the logit, or the logarithm of the probability."),
]
Seed = Annotated[int, Option("The seed of everything that is random.", low=0)]
ReferenceChoice = Annotated[
    StrPath,
    Option(
        "The networks that find and name things: auto downloads them once, none goes without, and "
        "a folder is one that `eclad download` wrote. ECLAD_REFERENCES can stand in for auto.",
        command_type=str,
    ),
]
MaxPerClass = Annotated[
    int | None, Option("Use a random draw of this many images per class. Default: all.", low=1)
]
BatchSize = Annotated[
    int | None,
    Option("Images per pass of the network. Default: chosen by device and image size.", low=1),
]
Overwrite = Annotated[bool, Option("Replace what --out holds.")]

FinishedRun = Annotated[
    "eclad_rapids.Run | StrPath",
    Option(
        "A run's store.",
        python_help="A run, or the path of its store.",
        is_argument=True,
        command_type=Path,
    ),
]
ModelOfRun = Annotated[
    "torch.nn.Module | str | None",
    Option(
        "The run's model. Needed only if it is your own code.",
        python_help="The run's model. With None, a library's model is built again from the "
        "store's record.",
        command_type=str | None,
    ),
]
WeightsOfRun = Annotated[
    StrPath | None, Option("The run's weights. Needed only if the file has moved.")
]
DataOfRun = Annotated[
    "StrPath | torch.utils.data.Dataset | Sequence[tuple[object, int]] | None",
    Option(
        "The run's images. Needed only if they have moved.",
        python_help="The run's images. Needed only if they have moved, or came from a Dataset.",
        command_type=Path | None,
    ),
]
TransformOfRun = Annotated[
    "Callable[[Image.Image], torch.Tensor] | None",
    Option(
        "The run's transform. Needed if the run was made with one, and for pictures if it was "
        "made from a Dataset's tensors.",
        python_only=True,
    ),
]
NewImages = Annotated[
    "StrPath | Image.Image | np.ndarray | torch.Tensor | Sequence[object]",
    Option(
        "Image files, folders of them, or a manifest.",
        python_help="A file, a folder, a manifest, a PIL image, a uint8 array or a tensor, or a "
        "list of those. A float tensor is taken as the model's input, already normalised.",
        is_argument=True,
        command_type=list[Path],
    ),
]


@dataclass(frozen=True, kw_only=True)
class DeviceOptions:
    """Says what to compute on."""

    device: Annotated[
        DeviceName, Option("What to compute on. auto takes a GPU if there is one.")
    ] = "auto"


@dataclass(frozen=True, kw_only=True)
class WorkerOptions(DeviceOptions):
    """Says which processes do the work."""

    workers: Annotated[
        int | None,
        Option(
            "How many worker processes to start, one per GPU. 0 works in this process. Default: "
            "all GPUs if there are several, else 0. With --scheduler, how many to wait for.",
            low=0,
        ),
    ] = None
    scheduler: Annotated[
        "StrPath | distributed.Client | None",
        Option(
            "Join a running dask cluster, by its address or scheduler file.",
            python_help="Join a running dask cluster, by its address, scheduler file or Client.",
            command_type=str | None,
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class OriginOptions:
    """Says where a finished run's model and images are, if its store cannot."""

    model: ModelOfRun = None
    weights: WeightsOfRun = None
    data: DataOfRun = None
    transform: TransformOfRun = None


@dataclass(frozen=True, kw_only=True)
class PreprocessingOptions:
    """Says how a picture becomes the model's input."""

    size: Annotated[
        int | Sequence[int] | None,
        Option(
            "The side of the model's input, or HEIGHTxWIDTH. Default: the model's.",
            python_help="The input's side, or its height and width. Default: the model's.",
        ),
    ] = None
    mean: Annotated[
        float | Sequence[float] | None,
        Option("Subtracted from each channel, on a scale of 0 to 1. Default: the model's."),
    ] = None
    std: Annotated[
        float | Sequence[float] | None,
        Option("Divides each channel, on a scale of 0 to 1. Default: the model's."),
    ] = None
    intensity_range: Annotated[
        Sequence[float] | None,
        Option(
            "The values of black and of white in images of over 8 bits. Default: 0,65535, or a "
            "DICOM file's own window."
        ),
    ] = None
    crop: Annotated[
        float | None,
        Option(
            "Keep this share of each side: 0.875 is Resize(256), CenterCrop(224). Default: all."
        ),
    ] = None
    interpolation: Annotated[
        Interpolation | None, Option("The filter for resizing images. Default: the model's.")
    ] = None

    @property
    def preprocessing_given(self) -> dict[str, Any]:
        """The options of this class that were given, by name."""
        values = {name: getattr(self, name) for name in declarations(PreprocessingOptions)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class SampleOptions:
    """Says which of the images to use."""

    max_per_class: MaxPerClass = None
    seed: Seed = 0


@dataclass(frozen=True, kw_only=True)
class DataOptions(SampleOptions, PreprocessingOptions):
    """Says how to read the data."""

    class_map: Annotated[
        Mapping[str, int] | None,
        Option(
            "The model's output for each class, such as ant=310,bee=309.",
            python_help="The model's output for each class, such as {'ant': 310, 'bee': 309}.",
        ),
    ] = None
    pattern: Pattern = None
    skip_unreadable: Annotated[bool, Option("List unreadable images, and go on without them.")] = (
        False
    )
    transform: Transform = None

    @property
    def outputs_by_class(self) -> dict[str, int] | None:
        """`class_map`, with text for the names of numbered classes too."""
        if self.class_map is None:
            return None
        return {str(name): output for name, output in self.class_map.items()}

    @property
    def sets_colours(self) -> bool:
        """Whether the user has said how pixel values become the model's input."""
        return self.transform is not None or (self.mean is not None and self.std is not None)


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """Says what kind of answer the model gives, and where the labels are."""

    task: Annotated[
        TaskName | None,
        Option("What the model does. Default: inferred, if the model and labels leave no doubt."),
    ] = None
    targets: Annotated[
        Sequence[str] | str | None,
        Option("The manifest's columns that hold the labels, in the order of the model's outputs."),
    ] = None
    output: Annotated[
        str | int | None,
        Option(
            "The part of the model's output to explain, by its position or key, such as 1 or "
            "heads.main. Default: inferred.",
            command_type=str | None,
        ),
    ] = None
    activation: Annotated[
        Literal["softmax", "sigmoid"] | None,
        Option(
            "Whether a segmenter's outputs compete for each pixel, or each has a sigmoid of its "
            "own. Default: inferred."
        ),
    ] = None
    map_margin: Annotated[
        int | None,
        Option(
            "The pixels at each edge of the input that a segmenter's map leaves out. Default: "
            "measured.",
            low=0,
        ),
    ] = None
    tile: Annotated[
        int | None,
        Option(
            "Cut each image into overlapping tiles with this side, in place of shrinking it.",
            low=16,
            high=4096,
        ),
    ] = None
    min_confidence: Annotated[
        float | None,
        Option(
            "The probability from which a detection counts, or a multi-label model gives a label. "
            "Default: 0.5, or Ultralytics' own 0.25 for its detectors.",
            low=0.01,
            high=0.99,
        ),
    ] = None

    @property
    def target_columns(self) -> tuple[str, ...]:
        names = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        return tuple(name.strip() for name in names or ())


@dataclass(frozen=True, kw_only=True)
class MaskOptions:
    """Says how to read ground-truth masks."""

    important: Annotated[
        Collection[int] | Collection[str] | None,
        Option(
            "The numbers or colours in the masks of the things that decide the class, such as 1,2 "
            "or '#ff0000'.",
            command_type=str | None,
        ),
    ] = None
    void: Annotated[
        Collection[int] | Collection[str] | None,
        Option(
            "The numbers or colours in the masks that are not scored. Default: 255 among numbered "
            "classes.",
            command_type=str | None,
        ),
    ] = None
    mask_type: Annotated[
        Literal["auto", "labels", "binary"],
        Option("Whether the masks hold a number for each thing, or are black and white."),
    ] = "auto"
    unmasked: Annotated[
        Collection[str], Option("The classes whose images have no mask files.")
    ] = ()


def layer_names(layers: Sequence[str] | str | None) -> Sequence[str] | None:
    """Read the option `layers`, which may be one text with commas."""
    return layers.split(",") if isinstance(layers, str) else layers
