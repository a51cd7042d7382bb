"""Whether the area of an important concept follows one of a manifest's columns."""

from collections.abc import Iterator

from eclad_rapids._formatting import percent
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, Finding
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.review import EXPECTED


def _judge(measured: Measurements, limits: Limits) -> Iterator[Finding]:
    """Yield each class's strongest confounder. One that is set aside lets the next follow."""
    run, reported = measured.run, set()
    for row in measured.details["confounders"]:
        concept, column = row["concept"], row["column"]
        size = min(row["explained"], abs(run.summary.importance[concept]))
        if not (row["significant"] and size >= limits.confounded_from):
            continue
        name = run.plan.class_names[run.summary.class_to_test(concept)]
        if (scope := name if measured.has_trials else None) in reported:
            continue
        label = run.review.label(concept)
        yield Finding(
            "confounder",
            DOUBT,
            f"Within a class, “{column}” explains {percent(row['explained'])} of the variation in "
            f"the area of {label}.",
            {"column": column, "explained": row["explained"]},
            concept,
            cause=f"{label} follows the column “{column}”",
            next_step=f"Compare the accuracy between the values of “{column}”.",
            classes=(name,),
            subject=concept,
            name=label,
        )
        if run.review.stance(concept).judgement != EXPECTED:
            reported.add(scope)


CHECK = Check(kind="confounder", revision=1, judge=_judge)
