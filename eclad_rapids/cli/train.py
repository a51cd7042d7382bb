"""`eclad train`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome


def train(
    data: options.Data,
    model: Annotated[str, Option(help="A name as for `eclad extract`, or file.py:function.")],
    out: Annotated[Path, Option(help="The .safetensors file to write.")],
    recipe: Annotated[str, Option(help="one-cycle, or paper for Appendix B's.")] = "one-cycle",
    epochs: Annotated[
        int | None, Option(help="Default: 14, or more for under 200 images; up to 60 for paper.")
    ] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from random weights, not pretrained ones.")
    ] = False,
    turns: Annotated[
        bool, Option(help="Let one-cycle turn images. Switch off if orientation decides the class.")
    ] = True,
    held_out: Annotated[float, Option(help="The share of each class kept for testing.")] = 0.15,
    pattern: options.Pattern = None,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    intensity_range: options.IntensityRange = None,
    crop: options.Crop = None,
    interpolation: options.Interpolation = None,
    batch_size: Annotated[int, Option(help="Images per step.")] = 24,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Train a classifier. Its weights file holds all that `extract` needs to know."""
    result = eclad.train(**options.parsed(locals()))
    text = f"Accuracy after {result.epochs} epochs: {result.train_accuracy:.1%} in training"
    if result.held_out_accuracy is not None:
        text += f", {result.held_out_accuracy:.1%} on {result.held_out_images} held-out images"
    return Outcome(asdict(result) | {"weights": str(out)}, f"{text}\nWeights: {out}")
