"""`eclad explain`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, Overwrite, StorePath, with_flags
from eclad_rapids.errors import some_of
from eclad_rapids.options.declaration import check_options
from eclad_rapids.options.extraction import ExplainOptions


@with_flags(ExplainOptions)
def explain(
    arguments: Arguments,
    run: StorePath,
    out: Annotated[Path, Option(help="The folder to write to.")],
    overwrite: Overwrite = False,
) -> Outcome:
    """Show where a run's concepts are in new images, and how much they matter there."""
    from eclad_rapids.methods.explain import explain_images, named_images
    from eclad_rapids.report.explanation_files import write_explanations
    from eclad_rapids.runs.stored_run import StoredRun

    options = ExplainOptions(**arguments)
    check_options(options)
    opened = StoredRun.open(run)
    files = named_images(options.images, options.pattern)
    explain_files = partial(explain_images, opened, options)
    index = write_explanations(
        opened, explain_files, files, out, novel_beyond=options.novel_beyond, overwrite=overwrite
    )
    novel = [entry["image"] for entry in index if entry["novel_area"] > 0]
    text = (
        f"Explained {len(index)} images. {out} holds labels/, overlays/, importance.csv and "
        "legend.png."
    )
    if novel:
        text += f"\nSomething is novel in {len(novel)}: {printable(some_of(novel))}."
    return Outcome({"out": str(out), "images": index}, text)
