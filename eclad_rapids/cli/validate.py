"""`eclad validate`."""

from dataclasses import asdict

import eclad_rapids as eclad
from eclad_rapids._formatting import records
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, with_flags
from eclad_rapids.cli.output import check_report_path, concept_cell, table
from eclad_rapids.options.checks import ValidateOptions


@with_flags(ValidateOptions)
def validate(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Score a run's concepts against ground-truth masks."""
    run = arguments["run"]
    if not no_report:
        check_report_path(run)
    result = eclad.validate(**arguments)
    from eclad_rapids._formatting import figure
    from eclad_rapids.report.run_page import score_rows

    report = None if no_report else str(eclad.write_report(run))
    concepts = [
        (
            concept_cell(result._review, n),
            figure(c.importance),
            c.primitive_pixels,
            figure(c.dst_pixels),
            "aligned" if c.aligned_pixels else "",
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
    ]
    if report:
        parts.append(f"Report: {report}")
    document = {
        "summed": asdict(result.summed),
        "per_pixel": asdict(result.per_pixel),
        "primitives": records(result.primitives.reset_index()),
        "concepts": records(result.concepts.reset_index()),
        "report": report,
    }
    return Outcome(document, "\n\n".join(parts))
