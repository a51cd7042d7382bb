"""Telling the removed causes from any others, among the findings of a repair's fresh check."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from eclad_rapids._formatting import listed
from eclad_rapids.audits.results import StoredAudit, audit_of
from eclad_rapids.checks import concepts
from eclad_rapids.checks.finding import DOUBT, SHORTCUT, Finding, to_accept
from eclad_rapids.comparison.causes import alarms, are_one, unsure_shortcuts
from eclad_rapids.comparison.overlap import Overlap
from eclad_rapids.errors import some_of
from eclad_rapids.repairs.causes import Cause, kinds_of
from eclad_rapids.repairs.conclusion import INCONCLUSIVE, STILL_RELIES, TRAIN_MORE, Conclusion
from eclad_rapids.runs.outcomes import CONFIRMED
from eclad_rapids.runs.review import UNEXPECTED
from eclad_rapids.runs.stored_run import StoredRun

_SIGNS_OF_A_SOURCE = ("size", "aspect", "format")  # kinds of finding about the files
_ACCEPT = "run `{}` on the fresh check's store, and repeat the repair."


@dataclass(frozen=True)
class FreshCheck:
    """Holds the new model's audit, the old run, how they overlap, and what was to be removed."""

    audit: StoredAudit
    old_run: StoredRun
    overlap: Overlap
    removed: Sequence[Cause]

    @cached_property
    def _survivors(self) -> set[int]:
        """The new concepts that lie where removed ones did."""
        members = self.old_run.review.members
        parts = (
            part for cause in self.removed for each in cause.concepts for part in members(each)
        )
        return {match for part in parts for match in self.overlap.matches(part)}

    @cached_property
    def _things(self) -> set[str]:
        """The ids of the removed things, and of what is the same, such as the opposite scenery."""
        own = {each for cause in self.removed for each in cause.things}
        return own.union(*(pair for pair in self.audit._details.get("same", ()) if own & {*pair}))

    def _was_removed(self, finding: Finding) -> bool:
        names = self.old_run.plan.class_names
        is_aspect = any(
            finding.kind in kinds_of(cause) and names[cause.cued_class] in finding.classes
            for cause in self.removed
        )
        is_thing = not self._things.isdisjoint((finding.id, finding.part_of))
        return is_aspect or is_thing or finding.concept in self._survivors

    def _may_hide_removed(self, gap: Finding) -> bool:
        if gap.kind == concepts.CHECK.kind:
            return any(cause.concepts for cause in self.removed)
        return gap.test is None or self._was_removed(gap)

    def _rejected(self) -> Iterator[tuple[int, str]]:
        """Yield the new concepts in use that lie where the old review rejected something."""
        review, new = self.old_run.review, self.audit._run
        for concept in (c for c in review.concepts if review.stance(c).judgement == UNEXPECTED):
            for match in self.overlap.matches(concept)[:1]:
                if (
                    new.summary.outcome(match) == CONFIRMED
                    and not new.review.stance(match).judgement
                ):
                    yield (
                        match,
                        f"{new.concept_name(match)}, which lies where "
                        f"{self.old_run.concept_name(concept)} did in the old model",
                    )

    @cached_property
    def left(self) -> list[dict[str, Any]]:
        """The entries that `Repair.left` describes."""
        gone = {each.id for each in self.audit._verdict.findings if self._was_removed(each)}
        earlier = audit_of(self.old_run)
        old = alarms(earlier) if earlier else []
        rejected = {str(match): name for match, name in self._rejected()}
        found = [
            {name: cause[name] for name in ("id", "name", "outcome")}
            | {"is_new": not any(are_one(each, cause, self.overlap) for each in old)}
            for cause in alarms(self.audit)
            if cause["id"] not in gone and cause["id"] not in rejected
        ]
        return [
            {"id": number, "name": name, "outcome": SHORTCUT, "is_new": False}
            for number, name in rejected.items()
            if int(number) not in self._survivors
        ] + found

    def conclusions(self) -> Iterator[Conclusion]:
        """Yield whatever keeps the fresh check from clearing the model of the removed causes."""
        again = [name for match, name in self._rejected() if match in self._survivors]
        for finding in self.audit._verdict.findings:
            accept = _ACCEPT.format(to_accept(finding.id))
            if finding.outcome == SHORTCUT and self._was_removed(finding):
                again.append(finding.cause)
            elif finding.is_gap and self._may_hide_removed(finding):
                verdict = f"The fresh check cannot clear the new model. {finding.text}"
                yield Conclusion(
                    INCONCLUSIVE, verdict, f"Look at its report. If you accept that, {accept}"
                )
            elif finding.outcome == DOUBT and finding.kind in _SIGNS_OF_A_SOURCE:
                yield Conclusion(
                    INCONCLUSIVE,
                    f"The classes seem to come from different sources, since {finding.cause}. So "
                    "these images cannot show whether the model now goes by the subject, or by "
                    "other traces of the source.",
                    "Repair a run in which all classes come from one source. Or, if they do, "
                    + accept,
                )
        for cause in again:
            yield Conclusion(STILL_RELIES, f"A fresh check finds it again: {cause}.", TRAIN_MORE)

    def sentence(self) -> str:
        """Say what else the new model goes by."""
        findings = self.audit._verdict.findings
        unsure = {each.id for each in unsure_shortcuts(self.audit)}
        names = {
            outcome: [
                each["name"] + " (which may be the real cause)" * (each["id"] in unsure)
                for each in self.left
                if each["outcome"] == outcome
            ]
            for outcome in (SHORTCUT, DOUBT)
        }
        shortcuts = f"another shortcut: {listed(names[SHORTCUT])}" if names[SHORTCUT] else ""
        doubts = (
            f" It has doubts about {some_of(dict.fromkeys(names[DOUBT]), 3)}."
            if names[DOUBT]
            else ""
        )
        gaps = " Some of its tests could not rule one out." * any(f.is_gap for f in findings)
        return f"A fresh check finds {shortcuts or 'no other shortcut'}.{gaps}{doubts}"

    def next_step(self) -> str:
        """Say what to do after a repair that has worked."""
        if other := next((each for each in self.left if each["outcome"] == SHORTCUT), None):
            return (
                f"Look at the pictures of {other['name']}. If it is a real cause, run "
                f"`{to_accept(other['id'])}` on the fresh check's store. If not, repair the new "
                "model in turn."
            )
        return "Compare the two runs, and test the new model on images from another source."

    def finding_sentences(self) -> list[str]:
        alarming = (each for each in self.audit._verdict.findings if each.is_alarm)
        texts = (f"The fresh check ({each.outcome}): {each.text}" for each in alarming)
        # Each run numbers its concepts anew.
        return [re.sub(r"\bconcept \d+", r"\g<0> of the new model", text) for text in texts]
