"""Choosing what a repair removes: concepts, and aspects of the whole image."""

from collections.abc import Sequence
from typing import NamedTuple

from eclad_rapids._progress import log
from eclad_rapids.audits.findings.finding import DOUBT, SHORTCUT
from eclad_rapids.audits.findings.whole_image import ASPECT_KINDS, aspect_outcome, worst_row
from eclad_rapids.audits.results import SECTION, read_audit
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.runs.review import EXPECTED, FINDINGS, UNEXPECTED, as_list, subject_named
from eclad_rapids.runs.stored_run import StoredRun

_REMOVABLE = f"A repair removes concepts, and these aspects: {', '.join(ASPECT_KINDS)}."


class Cause(NamedTuple):
    """Holds one thing that the model should stop going by."""

    subject: int | str  # a concept's number, or the kind of an aspect
    label: str
    cued_class: int  # the position of the class that it is a sign of
    is_named: bool  # whether a person has named it or called it unexpected
    exchanged: str | None = None  # for an aspect, which of the audit's edits gives it
    parts: tuple[int, ...] = ()  # for a concept, itself and those merged into it

    @property
    def is_concept(self) -> bool:
        return not isinstance(self.subject, str)


def choose_causes(
    run: StoredRun, remove: Sequence[int | str] | int | str | None, *, flagged: bool
) -> list[Cause]:
    """Return the causes that the user names and, if asked for, those that are flagged."""
    if not run.plan.task.can_be_repaired:
        raise InputError(
            f"A repair does not apply to a run of {run.plan.task.title}. It takes classification, "
            "multilabel or regression, with labels. Remove the cause from the data, and retrain."
        )
    named = [_named(run, given) for given in as_list(remove)]
    if not named and not flagged:
        raise InputError("Say what to remove, with --flagged or as in --remove 3,frame.")
    subjects = named + (_flagged(run) if flagged else [])
    if not subjects:
        raise InputError(
            f"Nothing in {run.path} that a repair can remove is a shortcut or is marked as "
            "unexpected. Name what to remove, as in --remove 3,frame."
        )
    causes = [_cause(run, subject, subject in named) for subject in dict.fromkeys(subjects)]
    return sorted(causes, key=lambda cause: not cause.is_concept)


def _named(run: StoredRun, given: int | str) -> int | str:
    if given in FINDINGS and given not in ASPECT_KINDS:
        raise InputError(f"No edit of the images can remove {given!r}. {_REMOVABLE}")
    subject = subject_named(given, run.review, run.n_concepts, ASPECT_KINDS)
    if subject == "colour" and run.plan.preprocessing.channels == 1:
        raise InputError("The model takes grey images, so it has no colour to go by. Drop it.")
    if (entry := run.review.entry(subject)).judgement == EXPECTED:
        log.warning("Removing %s, though %s marked it as expected.", _label(run, subject), entry.by)
    return subject if isinstance(subject, str) else run.review.whole(subject)


def _flagged(run: StoredRun) -> list[int | str]:
    audit, review = read_audit(run.path), run.review
    judged: list[int | str] = [*map(review.whole, review.concepts), *review.findings]
    subjects = [each for each in judged if review.entry(each).judgement == UNEXPECTED]
    if run.summary.experiments is None and not subjects:
        raise InputError(
            f"{run.path} has no audit with experiments, so nothing is flagged. Run `eclad audit`."
        )
    for check in audit.checks if audit else ():
        if check["outcome"] == SHORTCUT:
            concept = check["concept"]
            subjects.append(check["kind"] if concept is None else review.whole(concept))
    beyond = [each for each in subjects if isinstance(each, str) and each not in ASPECT_KINDS]
    if beyond:
        log.warning("Flagged, but left as it is: %s. %s", some_of(set(beyond)), _REMOVABLE)
    return [subject for subject in subjects if subject not in beyond]


def _label(run: StoredRun, subject: int | str) -> str:
    return f"the {subject}" if isinstance(subject, str) else run.review.label(subject)


def _cause(run: StoredRun, subject: int | str, is_named: bool) -> Cause:
    label = _label(run, subject)
    is_named = is_named or run.review.entry(subject).judgement == UNEXPECTED
    if not isinstance(subject, str):
        if not run.merged.summary.area[subject].any():
            raise InputError(f"{run.review.title(subject)} is in none of the images. Leave it out.")
        cued_class, parts = run.merged.summary.class_to_test(subject), run.review.members(subject)
        return Cause(subject, label, cued_class, is_named, parts=tuple(parts))
    rows = (run.attributes.get(SECTION) or {}).get("aspects", [])
    if not (rows := [row for row in rows if row["aspect"] == subject]):
        return Cause(subject, label, 0, is_named, subject)
    # Exchanging the grain hides much of an image, so the texture's gentler edit goes first.
    gentle = [
        row for row in rows if row["exchanged"] == subject and aspect_outcome(row) == SHORTCUT
    ]
    row = worst_row(gentle or rows)
    exchanged = row["exchanged"] if aspect_outcome(row) in (SHORTCUT, DOUBT) else subject
    return Cause(subject, label, run.plan.class_names.index(row["class"]), is_named, exchanged)
