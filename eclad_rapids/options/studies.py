"""The options of `synthesize`, `train` and `run_study`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal

from eclad_rapids._files import StrPath
from eclad_rapids.options import shared
from eclad_rapids.options.choices import DatasetName
from eclad_rapids.options.declaration import Option


@dataclass(frozen=True)
class SynthesizeOptions:
    """The arguments of `synthesize`."""

    dataset: Annotated[
        DatasetName, Option("Which dataset to draw.", title="The dataset", is_argument=True)
    ]
    out: Annotated[StrPath, Option("A new or empty folder.")]
    _: KW_ONLY
    per_class: Annotated[int, Option("How many images to draw for each class.", low=1)] = 200
    size: Annotated[int, Option("The images' side, in pixels.", low=48, high=2048)] = 224
    seed: shared.Seed = 0
    textures: Annotated[
        StrPath | None,
        Option("A folder with a subfolder of photographs per material. Default: drawn textures."),
    ] = None


@dataclass(frozen=True)
class TrainOptions(shared.PreprocessingOptions, shared.DeviceOptions):
    """The arguments of `train`."""

    model: Annotated[str, Option("A timm, torchvision or Hugging Face name, or file.py:function.")]
    data: Annotated[
        StrPath,
        Option(
            "A folder with one subfolder of images per class, a manifest, shards or Parquet.",
            is_argument=True,
        ),
    ]
    _: KW_ONLY
    out: Annotated[StrPath, Option("The .safetensors file to write.")]
    recipe: Annotated[
        Literal["one-cycle", "paper"],
        Option("How to train: in a way that suits small datasets, or as the ECLAD paper does."),
    ] = "one-cycle"
    epochs: Annotated[
        int | None,
        Option(
            "Passes over the images. Default: 14, more for under 200 images, up to 60 for paper.",
            low=1,
        ),
    ] = None
    from_scratch: Annotated[bool, Option("Start from random weights, not pretrained ones.")] = False
    turns: Annotated[
        bool,
        Option(
            "Let one-cycle rotate the images, if their orientation says nothing about the class.",
            has_opposite=True,
        ),
    ] = False
    brightness: Annotated[
        float,
        Option(
            "Let one-cycle vary the brightness by up to this share, such as 0.3, if it says "
            "nothing about the class.",
            low=0,
            high=0.9,
        ),
    ] = 0
    held_out: Annotated[
        float,
        Option(
            "The share of each class that is kept for testing, unless a manifest has a validation "
            "split.",
            low=0,
            high=0.9,
        ),
    ] = 0.15
    group: Annotated[
        str | None,
        Option("A manifest's column, such as lot or patient, whose images are held out together."),
    ] = None
    pattern: shared.Pattern = None
    batch_size: Annotated[int, Option("Images per step.", low=2)] = 24
    seed: shared.Seed = 0
    overwrite: shared.Overwrite = False


@dataclass(frozen=True)
class StudyOptions(shared.WorkerOptions):
    """The arguments of `run_study`."""

    study: Annotated[StrPath, Option("A study file, in TOML.", is_argument=True)]
    _: KW_ONLY
    out: Annotated[StrPath | None, Option("The folder to write to. Default: stores/<STUDY>.")] = (
        None
    )
    data_root: Annotated[
        StrPath | None,
        Option("Where the study's paths of data start. Default: the study file's folder."),
    ] = None
