"""`eclad synth`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome


def synth(
    dataset: Annotated[str, Argument(help="AB, ABplus, BigSmall, CO, colorGB or isA.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    per_class: Annotated[int, Option(help="Images in each class.")] = 200,
    size: Annotated[int, Option(help="The images' side, in pixels.")] = 224,
    seed: options.Seed = 0,
    textures: Annotated[
        Path | None, Option(help="Photographs to use, in a subfolder per material.")
    ] = None,
) -> Outcome:
    """Draw one of the paper's synthetic datasets, with exact masks."""
    data = eclad.synthesize(
        dataset, out, per_class=per_class, size=size, seed=seed, textures=textures
    )
    masks = out / "components"
    return Outcome({"data": str(data), "masks": str(masks)}, f"Images: {data}\nMasks:  {masks}")
