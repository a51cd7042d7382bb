"""`eclad consistency`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import describe_consistency


def consistency(
    data: options.Images,
    model: options.Model = None,
    weights: Annotated[list[Path] | None, Option(help="Repeat it to compare several.")] = None,
    out: Annotated[Path | None, Option(help="Default: stores/<DATA>-consistency.zarr.")] = None,
    label: options.Label = None,
    signed: Annotated[
        bool, Option("--signed", help="Compare signed maps, not magnitudes.")
    ] = False,
    steps: options.Steps = 50,
    target: options.Target = "logit",
    max_per_class: options.MaxPerClass = None,
    class_map: options.ClassMap = None,
    pattern: options.Pattern = None,
    skip_unreadable: options.SkipUnreadable = False,
    size: options.Size = None,
    mean: options.Mean = None,
    std: options.Std = None,
    intensity_range: options.IntensityRange = None,
    crop: options.Crop = None,
    interpolation: options.Interpolation = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    batch_size: options.BatchSize = None,
    no_report: options.NoReport = False,
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Score how well five attribution methods agree about a model."""
    result = eclad.consistency(**options.for_api(locals(), "-consistency"))
    return describe_consistency(result, None if no_report else eclad.write_report(result))
