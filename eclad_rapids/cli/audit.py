"""`eclad audit`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import records, rounded


def audit(
    run: options.RunPath,
    masks: Annotated[
        Path | None,
        Option(help="Where the evidence should be. Default: components or ground_truth, if any."),
    ] = None,
    important: options.Important = None,
    mask_type: options.MaskType = "auto",
    unmasked: options.Unmasked = None,
    margin: Annotated[
        float | None,
        Option(help="Input pixels around a mask that count as inside. Default: diagonal / 10."),
    ] = None,
    fail_above: Annotated[
        float | None, Option(help="Exit with 1 if more of a class's evidence lies outside.")
    ] = None,
    group: Annotated[
        str | None, Option(help="A manifest column, such as lot or patient, to resample by.")
    ] = None,
    seeds: Annotated[int, Option(help="Other seeds to compare the concepts with.")] = 3,
    max_per_class: Annotated[
        int | None, Option(help="Images to run the model on. Default: about 200 in all.")
    ] = None,
    model: options.RunModel = None,
    weights: options.RunWeights = None,
    data: Annotated[Path | None, Option(help="Needed only if the run's images have moved.")] = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    scheduler: options.Scheduler = None,
    batch_size: options.BatchSize = None,
    no_report: options.NoReport = False,
) -> Outcome:
    """Check a run for shortcuts, and say how sure its concepts are."""
    result = eclad.audit(**options.for_run(locals()))
    from eclad_rapids.audits.verdict import verdict

    report = None if no_report else str(eclad.write_report(run))
    headline, findings = verdict(eclad.open_run(run), result)
    shortcuts = None if result.shortcuts is None else result.shortcuts.reset_index()
    parts = [
        "\n  ".join(finding.text for finding in (headline, *findings)),
        *([] if shortcuts is None else [rounded(shortcuts)]),
        rounded(result.concepts.reset_index()),
        *[f"Failed: a class has over {fail_above} of its evidence outside."] * result.failed,
        *([f"Report: {report}"] if report else []),
    ]
    document = {
        "verdict": headline.text,
        "findings": [finding.text for finding in findings],
        "failed": result.failed,
        "shortcuts": None if shortcuts is None else records(shortcuts),
        "agreement": result.agreement,
        "concepts": records(result.concepts.reset_index()),
        "errors": records(result.errors),
        "confounders": records(result.confounders),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts), failed=result.failed)
