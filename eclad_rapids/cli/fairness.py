"""`eclad fairness`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import describe_fairness
from eclad_rapids.errors import require_range


def fairness(
    data: options.Images,
    concepts: Annotated[
        Path, Option(help="A subfolder of examples per concept, or a manifest CSV.")
    ],
    model: options.Model = None,
    weights: options.Weights = None,
    out: Annotated[Path | None, Option(help="Default: stores/<DATA>-fairness.zarr.")] = None,
    label: options.Label = None,
    layers: Annotated[str | None, Option(help="Default: the last block's convolutions.")] = None,
    attribution: Annotated[str, Option(help="gradient or integrated-gradients.")] = "gradient",
    fail_beyond: Annotated[
        float | None, Option(help="Exit with 1 if a pair leans further than this from 0.5.")
    ] = None,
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
    """Score whether a model leans to one concept over another, with no labels for either."""
    given = dict(locals())
    require_range("--fail-beyond, a distance from 0.5,", given.pop("fail_beyond"), 0, 0.499)
    result = eclad.fairness(**options.for_api(given, "-fairness"))
    outcome = describe_fairness(result, None if no_report else eclad.write_report(result))
    failed = fail_beyond is not None and bool((result.pairs["lean"] > fail_beyond).any())
    note = f"\n\nFailed: a pair leans beyond {fail_beyond}." * failed
    return replace(
        outcome,
        document=outcome.document | {"failed": failed},
        text=outcome.text + note,
        failed=failed,
    )
