"""Choosing what a repair removes: causes, each made of concepts, things and aspects."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from eclad_rapids._progress import log
from eclad_rapids.audits.results import StoredAudit, audit_of
from eclad_rapids.checks.aspect import AspectJudge, aspect_outcome
from eclad_rapids.checks.finding import SHORTCUT, Finding
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.experiments.edit import FRAME, PATTERN
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.review import EXPECTED, UNEXPECTED, as_list, subject_named
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import PART, SUBJECT, SUSPECT, Thing, cause_id
from eclad_rapids.verdicts.subjects import finding_ids

# Each aspect's edits, the gentlest first.
_ASPECTS = {c.kind: c.edit_keys for c in CHECKS if isinstance(c.judge, AspectJudge)}
_REMOVABLE = f"A repair removes concepts, things, and these aspects: {', '.join(_ASPECTS)}."
_BROAD = (FRAME, PATTERN)  # These move whatever lies in their place, and so real causes too.
_LARGE_FROM = 0.1  # of an image


class Cause(NamedTuple):
    """Holds something that the model should stop going by, in all the forms that tests saw."""

    subject: int | str  # a concept's number, a thing's id, or the kind of an aspect
    label: str
    cued_class: int  # the position of the class that it is a sign of
    concepts: tuple[int, ...] = ()  # as the review has merged them
    things: tuple[str, ...] = ()  # their ids
    aspects: tuple[str, ...] = ()  # the keys of the audit's edits that give them
    is_scenery: bool = False  # whether it is all that lies around a known subject
    is_outlined_by_concepts: bool = False  # or else by its things too
    absorbed: tuple[int | str, ...] = ()  # the subjects of the causes that proved to be this one

    @property
    def is_region(self) -> bool:
        return bool(self.concepts or self.things)

    @property
    def subjects(self) -> tuple[int | str, ...]:
        return self.subject, *self.absorbed

    def joined_with(self, other: "Cause") -> "Cause":
        return self._replace(
            concepts=tuple(dict.fromkeys(self.concepts + other.concepts)),
            things=tuple(dict.fromkeys(self.things + other.things)),
            aspects=tuple(dict.fromkeys(self.aspects + other.aspects)),
            absorbed=tuple(dict.fromkeys(self.subjects + other.subjects))[1:],
        )


def _is_same(run: StoredRun, first: Cause, second: Cause) -> bool:
    """Say whether two causes are one. Editing that twice would cover much of an image."""
    if {*first.concepts, *first.things} & {*second.concepts, *second.things}:
        return True
    if (first.cued_class, first.is_scenery) != (second.cued_class, second.is_scenery):
        return False
    pairs = product(things_of(run, first.things), things_of(run, second.things))
    is_same_aspect = not first.is_region and {*second.aspects} & {*first.aspects}
    return bool(is_same_aspect) or any(a.lies_like(b) for a, b in pairs)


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
    named = [each for given in as_list(remove) for each in _named(run, given)]
    if not named and not flagged:
        raise InputError("Say what to remove, with --flagged or as in --remove 3,frame.")
    subjects = named + (_flagged(run, audit) if flagged else [])
    if not subjects:
        raise InputError(
            f"Nothing in {run.path} that a repair can remove is a shortcut or is marked as "
            "unexpected. Name what to remove, as in --remove 3,frame."
        )
    causes: list[Cause] = []
    for cause in (_cause(run, audit, subject) for subject in subjects):
        if (same := next((each for each in causes if _is_same(run, each, cause)), None)) is None:
            causes.append(cause)
        else:
            causes[causes.index(same)] = same.joined_with(cause)
    _warn_of_expected_classes(run, causes)
    causes = [_with_outline_chosen(run, cause) for cause in causes]
    counts = Counter(cause.label for cause in causes)
    causes = [
        cause._replace(label=f"{cause.label} ({cause.subject})")
        if counts[cause.label] > 1
        else cause
        for cause in causes
    ]
    # The scenery goes first, since it would cover a pasted thing. An aspect then acts on both.
    return sorted(causes, key=lambda cause: (not cause.is_scenery, not cause.is_region))


def _has_subject(run: StoredRun, position: int) -> bool:
    return any(each.role == SUBJECT and each.target == position for each in run.things)


def _with_outline_chosen(run: StoredRun, cause: Cause) -> Cause:
    """Say what outlines a cause, if anything.

    In images that the references do not understand, their outlines stray onto real flaws. And a
    large concept beside an aspect only shows where that is strongest, as a vignette's corners do.
    """
    is_given = any(each.kind == SUSPECT for each in things_of(run, cause.things))
    is_understood = bool(cause.things) and _has_subject(run, cause.cued_class)
    if not cause.concepts or is_given or is_understood:
        return cause
    area = run.merged.summary.area[list(cause.concepts), cause.cued_class].sum()
    if cause.aspects and area >= _LARGE_FROM:
        return cause._replace(concepts=(), things=())
    return cause._replace(is_outlined_by_concepts=True)


def kinds_of(cause: Cause) -> set[str]:
    """Return the kinds of finding that a cause's aspects have."""
    return {kind for kind, keys in _ASPECTS.items() if {*keys} & {*cause.aspects}}


def things_of(run: StoredRun, ids: Sequence[str]) -> list[Thing]:
    return [thing for thing in run.things if thing.id in ids]


def _warn_of_expected_classes(run: StoredRun, causes: Iterable[Cause]) -> None:
    kinds = {cause.subject for cause in causes}
    for subject, entry in run.review.findings.items():
        if entry.judgement == EXPECTED and subject not in kinds and _kind(subject) in kinds:
            message = "The repair evens out the %s in all classes, though %s marked %s as expected."
            log.warning(message, _kind(subject), entry.by, subject)


def _kind(subject: int | str) -> str:
    return str(subject).partition(":")[0]


def _subject(run: StoredRun, finding_id: str) -> int | str:
    return run.review.whole(int(finding_id)) if finding_id.isdecimal() else finding_id


def _removable(run: StoredRun, subject: int | str) -> list[int | str]:
    """Return what an id stands for. A thing's key stands for that thing in every class."""
    if not isinstance(subject, str):
        return [run.review.whole(subject)]
    things = [thing.id for thing in run.things if subject in (thing.id, thing.key)]
    return [subject] if _kind(subject) in _ASPECTS else [*things]


def _named(run: StoredRun, given: int | str) -> list[int | str]:
    ids = finding_ids(run)
    if given in ids and not _removable(run, given):
        raise InputError(f"No edit of the images can remove {given!r}. {_REMOVABLE}")
    known = [each for each in ids if _kind(each) in _ASPECTS] + [t.id for t in run.things]
    subject = given if given in ids else subject_named(given, run.review, run.n_concepts, known)
    if _kind(subject) == "colour" and run.plan.preprocessing.channels == 1:
        raise InputError("The model takes grey images, so it has no colour to go by. Drop it.")
    if (entry := run.review.stance(subject)).judgement == EXPECTED:
        log.warning("Removing %s, though %s marked it as expected.", given, entry.by)
    return _removable(run, subject)


def _flagged(run: StoredRun, audit: StoredAudit | None) -> list[int | str]:
    review = run.review
    subjects = [each for each in review.subjects if review.stance(each).judgement == UNEXPECTED]
    if not run.is_audited and not subjects:
        raise InputError(
            f"{run.path} has no audit with experiments, so nothing is flagged. Run `eclad audit`."
        )
    shortcuts = [each for each in _findings(audit) if each.outcome == SHORTCUT]
    found = [_subject(run, each.part_of or each.id) for each in shortcuts]
    specific = [each for each in found if _kind(each) not in _BROAD]
    if specific != found and any(_removable(run, each) for each in specific):
        log.info("The frame and the pattern may only reflect the other causes, so they get no edit")
        found = specific
    if beyond := {str(each) for each in subjects + found if not _removable(run, each)}:
        log.warning("Flagged, but left as it is: %s. %s", some_of(beyond), _REMOVABLE)
    return [each for subject in found + subjects for each in _removable(run, subject)]


def _findings(audit: StoredAudit | None) -> list[Finding]:
    return audit._verdict.findings if audit else []


def _members(run: StoredRun, audit: StoredAudit | None, lead: int | str) -> Iterator[int | str]:
    """Yield a cause's own id, and those of the findings that the audit has joined to it."""
    yield lead
    for finding in _findings(audit):
        is_joined = finding.part_of is not None and _subject(run, finding.part_of) == lead
        counts = finding.outcome == SHORTCUT or finding.kind not in _ASPECTS
        if is_joined and counts and finding.judgement != EXPECTED:
            yield from _removable(run, _subject(run, finding.id))


def _cause(run: StoredRun, audit: StoredAudit | None, subject: int | str) -> Cause:
    members = list(dict.fromkeys(_members(run, audit, subject)))
    things = things_of(run, [each for each in members if isinstance(each, str)])
    own = next((each for each in _findings(audit) if each.id == str(subject)), None)
    if not isinstance(subject, str):
        if not run.merged.summary.area[subject].any():
            raise InputError(f"{run.review.title(subject)} is in none of the images. Leave it out.")
        cause = Cause(subject, run.concept_name(subject), run.merged.summary.class_to_test(subject))
    elif _kind(subject) in _ASPECTS:
        cause = _aspect(run, audit, subject)
    else:
        cause = _thing(run, things_of(run, [subject])[0], own)
    is_scenery = _has_subject(run, cause.cued_class) and any(
        t.kind == PART and t.role != SUBJECT and t.area > Limits.max_artefact_area for t in things
    )
    # The scenery's own edit brings its lighting and texture along, and spares the subject's.
    aspects = [m for m in members if _kind(m) in _ASPECTS and not is_scenery]
    if len(members) > sum(_kind(each) in _BROAD for each in members):
        aspects = [each for each in aspects if _kind(each) not in _BROAD]
    return cause._replace(
        concepts=tuple(each for each in members if not isinstance(each, str)),
        # The scenery of the opposite class is what takes this one's place.
        things=tuple(t.id for t in things if not is_scenery or t.target == cause.cued_class),
        aspects=tuple(key for each in aspects for key in _aspect(run, audit, str(each)).aspects),
        is_scenery=is_scenery,
    )


def _thing(run: StoredRun, thing: Thing, finding: Finding | None) -> Cause:
    target = thing.target
    if target is None and finding is not None and finding.test is not None:
        target = finding.test.target
    if target is None:
        raise InputError(
            f"No test has shown which class {thing.name} stands for. Check with more images."
        )
    return Cause(thing.id, thing.name, target)


def _aspect(run: StoredRun, audit: StoredAudit | None, subject: str) -> Cause:
    kind, names = _kind(subject), run.plan.class_names
    edit, label = _ASPECTS[kind][0], f"the {kind}"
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
        return Cause(kind, label, named_class or 0, aspects=(edit,))
    gentle, limits = audit._effects[edit, found.test.target], audit._policy.limits
    if (found.is_alarm or found.is_set_aside) and aspect_outcome(gentle, limits) != SHORTCUT:
        edit = found.test.edit
    cued_class = found.test.target if named_class is None else named_class
    return Cause(kind, label, cued_class, aspects=(edit,))


def _worst_finding(audit: StoredAudit | None, kind: str, class_name: str | None) -> Finding | None:
    findings = [each for each in _findings(audit) if each.kind == kind]
    findings.sort(key=lambda each: (not (each.is_alarm or each.is_set_aside), -each.weight))
    return next((each for each in findings if class_name in (None, *each.classes)), None)
