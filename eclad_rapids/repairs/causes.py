"""Choosing what a repair removes: concepts, and aspects of the whole image."""

import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from eclad_rapids._progress import log
from eclad_rapids.audits.results import StoredAudit, audit_of
from eclad_rapids.checks.aspect import AspectJudge, aspect_outcome
from eclad_rapids.checks.finding import SHORTCUT, Finding
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.runs.review import EXPECTED, UNEXPECTED, as_list, subject_named
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import cause_id
from eclad_rapids.verdicts.subjects import finding_ids

# Each aspect's edits, the gentlest first.
_ASPECTS = {c.kind: c.edit_keys for c in CHECKS if isinstance(c.judge, AspectJudge)}
_REMOVABLE = f"A repair removes concepts, and these aspects: {', '.join(_ASPECTS)}."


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
    audit = audit_of(run)
    named = [_named(run, each) for given in as_list(remove) for each in _within(run, audit, given)]
    if not named and not flagged:
        raise InputError("Say what to remove, with --flagged or as in --remove 3,frame.")
    subjects = named + (_flagged(run, audit) if flagged else [])
    if not subjects:
        raise InputError(
            f"Nothing in {run.path} that a repair can remove is a shortcut or is marked as "
            "unexpected. Name what to remove, as in --remove 3,frame."
        )
    causes: dict[tuple[int | str, int], Cause] = {}
    for subject in subjects:
        cause = _cause(run, audit, subject, subject in named)
        causes.setdefault((cause.subject, cause.cued_class), cause)
    _warn_of_expected_classes(run, causes.values())
    return sorted(causes.values(), key=lambda cause: not cause.is_concept)


def _warn_of_expected_classes(run: StoredRun, causes: Iterable[Cause]) -> None:
    kinds = {cause.subject for cause in causes}
    for subject, entry in run.review.findings.items():
        if entry.judgement == EXPECTED and subject not in kinds and _kind(subject) in kinds:
            message = "The repair evens out the %s in all classes, though %s marked %s as expected."
            log.warning(message, _kind(subject), entry.by, subject)


def _kind(subject: str) -> str:
    return subject.partition(":")[0]


def _within(run: StoredRun, audit: StoredAudit | None, given: int | str) -> list[int | str]:
    """Replace a thing by the concepts and aspects that the audit has joined to it, if any."""
    if audit is None or given not in {thing.id for thing in run.things}:
        return [given]
    joined = [each.id for each in audit._verdict.findings if each.part_of == given]
    return [each for each in joined if each.isdecimal() or _kind(each) in _ASPECTS] or [given]


def _named(run: StoredRun, given: int | str) -> int | str:
    ids = finding_ids(run)
    aspects = [each for each in ids if _kind(each) in _ASPECTS]
    if given in ids and given not in aspects:
        raise InputError(f"No edit of the images can remove {given!r}. {_REMOVABLE}")
    subject = subject_named(given, run.review, run.n_concepts, aspects)
    if _kind(str(subject)) == "colour" and run.plan.preprocessing.channels == 1:
        raise InputError("The model takes grey images, so it has no colour to go by. Drop it.")
    if (entry := run.review.entry(subject)).judgement == EXPECTED:
        log.warning("Removing %s, though %s marked it as expected.", _label(run, subject), entry.by)
    return subject if isinstance(subject, str) else run.review.whole(subject)


def _flagged(run: StoredRun, audit: StoredAudit | None) -> list[int | str]:
    review = run.review
    judged: list[int | str] = [*map(review.whole, review.concepts), *review.findings]
    subjects = [each for each in judged if review.entry(each).judgement == UNEXPECTED]
    if not run.is_audited and not subjects:
        raise InputError(
            f"{run.path} has no audit with experiments, so nothing is flagged. Run `eclad audit`."
        )
    for finding in audit._verdict.findings if audit else ():
        if finding.outcome == SHORTCUT:
            concept = finding.concept
            subjects.append(str(finding.subject) if concept is None else review.whole(concept))
    beyond = [each for each in subjects if isinstance(each, str) and _kind(each) not in _ASPECTS]
    if beyond:
        log.warning("Flagged, but left as it is: %s. %s", some_of(set(beyond)), _REMOVABLE)
    return [subject for subject in subjects if subject not in beyond]


def _label(run: StoredRun, subject: int | str) -> str:
    return f"the {_kind(subject)}" if isinstance(subject, str) else run.review.label(subject)


def _cause(run: StoredRun, audit: StoredAudit | None, subject: int | str, is_named: bool) -> Cause:
    label = _label(run, subject)
    is_named = is_named or run.review.entry(subject).judgement == UNEXPECTED
    if not isinstance(subject, str):
        if not run.merged.summary.area[subject].any():
            raise InputError(f"{run.review.title(subject)} is in none of the images. Leave it out.")
        cued_class, parts = run.merged.summary.class_to_test(subject), run.review.members(subject)
        return Cause(subject, label, cued_class, is_named, parts=tuple(parts))
    kind, names = _kind(subject), run.plan.class_names
    edit = _ASPECTS[kind][0]
    named_class = next((k for k, name in enumerate(names) if cause_id(kind, name) == subject), None)
    if named_class is not None:
        label += f" for “{names[named_class]}”"
    found = _worst_finding(audit, kind, None if named_class is None else names[named_class])
    if audit is None or found is None or found.test is None:
        are_opposites = run.plan.task.are_opposites(len(names))
        if named_class is None and len(names) > 1 and not are_opposites:
            raise InputError(
                f"No test has shown which class the {kind} stands for. Run `eclad audit`, or name "
                f"the class, as in --remove {shlex.quote(cause_id(kind, names[-1]))}."
            )
        return Cause(kind, label, named_class or 0, is_named, edit)
    gentle, limits = audit._effects[edit, found.test.target], audit._policy.limits
    if (found.is_alarm or found.is_set_aside) and aspect_outcome(gentle, limits) != SHORTCUT:
        edit = found.test.edit
    cued_class = found.test.target if named_class is None else named_class
    return Cause(kind, label, cued_class, is_named, edit)


def _worst_finding(audit: StoredAudit | None, kind: str, class_name: str | None) -> Finding | None:
    findings = [each for each in (audit._verdict.findings if audit else ()) if each.kind == kind]
    findings.sort(key=lambda each: (not (each.is_alarm or each.is_set_aside), -each.weight))
    return next((each for each in findings if class_name in (None, *each.classes)), None)
