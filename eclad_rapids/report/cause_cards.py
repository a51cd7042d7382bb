"""A card for each thing that a model goes by, or may go by. Pages are built around these."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from eclad_rapids._formatting import capitalised, distinct
from eclad_rapids.checks import question
from eclad_rapids.checks.finding import DOUBT, INCONCLUSIVE, NOTE, SHORTCUT, Finding
from eclad_rapids.errors import quoted
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.report.case_pictures import typical_tiles
from eclad_rapids.report.demonstration import Demonstration
from eclad_rapids.report.pictures import outlined_figure
from eclad_rapids.report.stored_pairs import StoredPairs
from eclad_rapids.runs import wording
from eclad_rapids.runs.outcomes import CONFIRMED, UNTESTED
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import THING_KINDS
from eclad_rapids.verdicts.causes import cause_of, most_telling
from eclad_rapids.verdicts.verdict import Verdict

OPEN, IN_USE, EXPECTED = "open", "in-use", "expected"
LABELS = {
    SHORTCUT: "Shortcut",
    DOUBT: "Doubt",
    OPEN: "Open question",
    IN_USE: "In use",
    UNTESTED: "Not proven",
    EXPECTED: "Expected",
}
"""The states of a card, in the order of a page."""

_MAX_HARMLESS_CONCEPTS = 3
_NUMBER = re.compile(r"“[^”]*”|(\d[\d.,]*)")


@dataclass
class Card:
    """Holds a cause's findings, with the one that names it first."""

    id: str
    state: str
    findings: list[Finding]
    groups: list[dict[str, Any]]
    run: StoredRun = field(repr=False)
    pairs: StoredPairs = field(repr=False)
    title: str = ""  # different from every other card's
    anchor: str = ""

    @property
    def label(self) -> str:
        return LABELS[self.state]

    @property
    def name(self) -> str:
        lead = self.findings[0]
        return lead.name or lead.cause or _sentences(lead.text)[0].rstrip(".")

    @property
    def classes(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.findings for name in each.classes))

    @property
    def subject(self) -> list[Any] | None:
        """What a review judges it as. One that only sums up some classes' tests has no id.

        The bare kind would also clear the alarms of the other classes.
        """
        if (lead := self.findings[0]).subject is None and not (
            lead.is_concern or lead.is_set_aside
        ):
            return None
        return ["concept", int(self.id)] if self.id.isdecimal() else ["finding", self.id]

    @property
    def sway_of_region(self) -> float:
        """The share of the answers that it flips, if it is a concept or a thing, and else −1."""
        lead = self.findings[0]
        if lead.concept is None and lead.kind not in (*THING_KINDS, question.KIND):
            return -1
        return 0 if lead.test is None else lead.test.strongest.flips.mean

    def _demonstration(self, finding: Finding) -> Demonstration | None:
        test = finding.test
        return test and Demonstration(self.run, finding, test, self.pairs.of_finding(finding))

    @cached_property
    def evidence(self) -> list[Finding]:
        """The findings, with the one that the card tells of first."""
        first = most_telling(self.findings)
        return [first, *(each for each in self.findings if each is not first)]

    @cached_property
    def _telling(self) -> Demonstration | None:
        return self._demonstration(self.evidence[0])

    @property
    def sentence(self) -> str:
        """One sentence with two numbers at most. It is empty if the title says it all."""
        if self._telling is not None:
            return self._telling.sentence()
        for each in _sentences(self.findings[0].text):
            is_new = each.lower().rstrip(".") != self.name.lower()
            if is_new and len(list(filter(None, _NUMBER.findall(each)))) <= 2:
                return each
        return ""

    @cached_property
    def pictures(self) -> list[dict[str, Any]]:
        """The cause with a line around it, and then a pair from its most telling test."""
        return self.pairs.room_for_cards.spent_on(self._draw)

    def _draw(self) -> list[dict[str, Any]]:
        lead = self.findings[0]
        own = self._demonstration(lead)
        outlined = [found] if (found := own and own.outlined()) else []
        if not outlined and lead.concept is not None:
            outlined = [
                outlined_figure(tile.pixels, tile.mask)
                for tile in typical_tiles(self.run.merged, self.run.review.whole(lead.concept), 1)
            ]
        if self._telling is None:
            return outlined or [each.figure() for each in self.pairs.of_finding(lead)[:2]]
        return outlined + self._telling.pair()


def _sentences(text: str) -> list[str]:
    return re.split(r"(?<=\.) (?=[A-Z\d“])", text)


def _state(finding: Finding) -> str | None:
    """Return what a finding makes of its cause, or None if it deserves no card."""
    if finding.is_alarm:
        return finding.outcome
    if finding.is_set_aside:
        return EXPECTED
    if finding.is_concern or finding.outcome == INCONCLUSIVE:
        return OPEN
    return IN_USE if finding.is_in_use else None


def cause_cards(run: StoredRun, verdict: Verdict, pairs: StoredPairs) -> list[Card]:
    """Return the cards, the worst first."""
    by_cause: dict[tuple[str, str], list[Finding]] = {}
    for finding in filter(_state, verdict.findings):
        # Findings without a subject of their own share their kind as an id, and no more.
        own = finding.text if finding.subject is None and not finding.part_of else ""
        by_cause.setdefault((cause_of(run, finding), own), []).append(finding)
    groups = {each["id"]: each["groups"] for each in verdict.causes}
    cards = []
    for (cause, _), findings in by_cause.items():
        state = min((_state(each) or "" for each in findings), key=list(LABELS).index)
        findings.sort(key=lambda each: each.part_of is not None)
        cards.append(Card(cause, state, findings, groups.get(cause, []), run, pairs))
    shown = {
        run.review.whole(f.concept) for c in cards for f in c.findings if f.concept is not None
    }
    is_told = bool(shown) or any(each.state in (SHORTCUT, IN_USE) for each in cards)
    cards += _harmless_concepts(run, pairs, shown, is_told=is_told)
    cards.sort(key=lambda each: list(LABELS).index(each.state))
    titles = distinct(
        [capitalised(each.name) for each in cards],
        [f", for {quoted(each.classes[:1])}" * bool(each.classes) for each in cards],
        [f" ({'concept ' * each.id.isdecimal()}{each.id})" for each in cards],
    )
    for number, (card, title) in enumerate(zip(cards, titles, strict=True)):
        card.title, card.anchor = title, f"cause-{number}"
    return cards


def _harmless_concepts(
    run: StoredRun, pairs: StoredPairs, shown: set[int], *, is_told: bool
) -> list[Card]:
    """Return cards for the first confirmed concepts that are not `shown`.

    Without any, return the top concept's, unless what the model goes by `is_told` already.
    """
    summary, cards = run.merged.summary, []
    order = [each for each in summary.report_order.tolist() if each not in shown]
    confirmed = [each for each in order if summary.outcome(each) == CONFIRMED]
    for concept in confirmed[:_MAX_HARMLESS_CONCEPTS] or order[: not is_told]:
        test, classes = None, tuple[str, ...]()
        if summary.experiments is not None and (row := summary.experiments.loc[concept])["pairs"]:
            test = Effect.of_summary(CONCEPT, summary.measured_as(concept), row)
            classes = (summary.class_names[row["tested_class"]],)
        text = f"{wording.headline(summary, concept)}. {wording.details(summary, concept)}"
        about: dict[str, Any] = {
            "classes": classes,
            "name": run.concept_name(concept),
            "test": test,
        }
        finding = Finding(CONCEPT, NOTE, text.rstrip(), concept=concept, subject=concept, **about)
        cards.append(
            Card(str(concept), IN_USE if confirmed else UNTESTED, [finding], [], run, pairs)
        )
    return cards
