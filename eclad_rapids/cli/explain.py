"""`eclad explain`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import eclad_rapids as eclad
from eclad_rapids._terminal import printable
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.errors import some_of


def explain(
    run: options.RunPath,
    images: Annotated[list[Path], Argument(help="Image files, folders of them, or a manifest.")],
    out: Annotated[Path, Option(help="The folder to write to.")],
    model: options.RunModel = None,
    weights: options.RunWeights = None,
    pattern: options.Pattern = None,
    novel_beyond: Annotated[
        float, Option(help="Mark pixels beyond this many radii of their concept. inf marks none.")
    ] = 1.25,
    device: options.Device = "auto",
    batch_size: options.BatchSize = None,
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Show where a run's concepts are in new images, and how much they matter there."""
    from eclad_rapids.methods.explain import named_images
    from eclad_rapids.models.loading import ModelSource
    from eclad_rapids.report.explanation_files import write_explanations

    opened = eclad.open_run(run)
    files = named_images(images, pattern)
    explain_files = partial(
        opened._explanations,
        ModelSource(model, weights),
        novel_beyond=novel_beyond,
        device=device,
        batch_size=batch_size,
    )
    index = write_explanations(
        opened, explain_files, files, out, options=novel_beyond, overwrite=overwrite
    )
    novel = [entry["image"] for entry in index if entry["novel_area"] > 0]
    notice = f"\nSomething is novel in {len(novel)}: {printable(some_of(novel))}." * bool(novel)
    return Outcome(
        {"out": str(out), "images": index},
        f"Explained {len(index)} images. {out} holds labels/, overlays/, importance.csv and "
        f"legend.png.{notice}",
    )
