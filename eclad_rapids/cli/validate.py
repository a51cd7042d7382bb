"""`eclad validate`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import records, table


def validate(
    run: options.RunPath,
    masks: Annotated[
        Path | None,
        Option(help="Default: components or ground_truth beside the data, or the data's folder."),
    ] = None,
    important: options.Important = None,
    mask_type: options.MaskType = "auto",
    unmasked: options.Unmasked = None,
    max_per_class: options.MaxPerClass = None,
    threshold: Annotated[
        float | None, Option(help="The DST below which a concept can be aligned.")
    ] = None,
    threshold_pixels: Annotated[float | None, Option(help="The same for DST in pixels.")] = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    no_report: options.NoReport = False,
) -> Outcome:
    """Score a run's concepts against ground-truth masks."""
    result = eclad.validate(**options.for_run(locals()))
    from eclad_rapids._formatting import figure
    from eclad_rapids.report.run_page import score_rows

    report = None if no_report else str(eclad.write_report(run))
    concepts = [
        (
            n,
            figure(c.importance),
            c.primitive_pixels,
            figure(c.dst_pixels),
            "aligned" * c.aligned_pixels,
        )
        for n, c in result.concepts.iterrows()
    ]
    scores = [
        (title, s.aligned, figure(s.rc), figure(s.ic), s.reason or "")
        for title, s in score_rows(result).items()
    ]
    parts = [
        table([("concept", "importance", "nearest", "DST in pixels", ""), *concepts]),
        table([("", "aligned", "RC", "IC", ""), *scores]),
        *([f"Report: {report}"] if report else []),
    ]
    document = {
        "summed": asdict(result.summed),
        "per_pixel": asdict(result.per_pixel),
        "primitives": records(result.primitives.reset_index()),
        "concepts": records(result.concepts.reset_index()),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts))
