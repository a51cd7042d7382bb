"""What a run says even without an audit: the top concept, and the classes that have none."""

from collections.abc import Iterator

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check
from eclad_rapids.checks.finding import NOTE, Finding
from eclad_rapids.runs import wording
from eclad_rapids.runs.stored_run import StoredRun


def opening_findings(run: StoredRun) -> Iterator[Finding]:
    summary = run.merged.summary
    for top in summary.report_order[:1].tolist():
        meaning = wording.headline(summary, top)
        area = float(summary.overall.area[top])
        text = (
            f"{run.review.title(top)} ranks first, and on average takes up {percent(area)} of an "
            "image's area: "
            f"{meaning[0].lower()}{meaning[1:]}. {wording.experiment_sentences(summary, top)}"
        )
        yield Finding("top-concept", NOTE, text.rstrip(), {"area": area}, top)
    if note := wording.no_local_evidence(run):
        yield Finding("no-local-evidence", NOTE, note, {"classes": run.no_local_evidence})


CHECK = Check(
    kind="top-concept",
    revision=1,
    judge=lambda measured, _limits: opening_findings(measured.run),
    other_kinds=("no-local-evidence",),
)
