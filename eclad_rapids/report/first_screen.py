"""How a run's report opens: whether to trust the model, what it goes by, and how bad that is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from eclad_rapids._formatting import counted, listed, percent, without_folders
from eclad_rapids.checks.finding import (
    DOUBT,
    INCONCLUSIVE,
    NONE_FOUND,
    NOTE,
    SHORTCUT,
    UNTESTED,
    Finding,
)
from eclad_rapids.report.cause_cards import OPEN, Card, cause_cards
from eclad_rapids.report.stored_pairs import StoredPairs
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.causes import CLASS_OUTCOMES
from eclad_rapids.verdicts.stored import recorded_in_training
from eclad_rapids.verdicts.verdict import Verdict

_ANSWERS = {
    SHORTCUT: "No.",
    DOUBT: "Not yet.",
    OPEN: "Some questions are open.",
    NONE_FOUND: "As far as these tests go, yes.",
    UNTESTED: "That has not been tested.",
}
_CLASS_WORDS = {
    SHORTCUT: "Shortcut",
    DOUBT: "Doubt",
    UNTESTED: "Not tested",
    INCONCLUSIVE: "Open question",
    NONE_FOUND: "Nothing found",
}
_LISTS = {
    NOTE: "What to know besides",
    NONE_FOUND: "What was tested, with nothing found",
    UNTESTED: "What was not tested",
}


def first_screen(run: StoredRun, verdict: Verdict, pairs: StoredPairs) -> dict[str, Any]:
    """Return the values for the verdict's template."""
    cards, tone = cause_cards(run, verdict, pairs), verdict.outcome
    is_open = any(each["outcome"] != NONE_FOUND for each in verdict.classes)
    if tone == NONE_FOUND and (is_open or any(each.state == OPEN for each in cards)):
        tone = OPEN
    front = _front(cards)
    # A caution that is no more than a note has a box of its own on the page.
    findings = [f for f in verdict.findings if f.kind != "cautions" or f.is_alarm or f.is_set_aside]
    warnings = map(without_folders, run.attributes["warnings"])
    on_cards = {id(each) for card in cards for each in card.findings}
    lists: dict[str, list[Finding]] = {title: [] for title in _LISTS.values()}
    for finding in (each for each in findings if id(each) not in on_cards):
        lists[_LISTS[finding.outcome]].append(finding)
    return verdict._asdict() | {
        "tone": tone,
        "answer": _ANSWERS[tone],
        "front": front,
        "others": [each for each in cards if all(each is not other for other in front)],
        "stakes": list(_stakes(run, verdict, cards)),
        "classes": _class_rows(run, verdict, cards),
        "lists": lists,
        "boxes": [w for w in warnings if not any(each.text.startswith(w) for each in findings)],
    }


def _front(cards: list[Card]) -> list[Card]:
    """Choose two cards: the worst, and unless that is a shortcut, the strongest region besides."""
    cards = [each for each in cards if each.findings[0].name] or cards  # The rest are no things.
    if not cards or cards[0].state == SHORTCUT:
        return cards[:2]
    return [cards[0], *sorted(cards[1:], key=lambda each: -each.sway_of_region)[:1]]


def _stakes(run: StoredRun, verdict: Verdict, cards: list[Card]) -> Iterator[str]:
    """Say how well the model does, and what its worst cause means for that."""
    yield run.answers.sentence()
    if (is_seen := recorded_in_training(run)) is not None and is_seen.any():
        yield f"That flatters it, as it was trained on {percent(is_seen.mean())} of them."
    if verdict.outcome == DOUBT and not run.plan.task.has_model:
        yield "A model may seem to do better on this data than it will on new images."
    elif verdict.outcome in (SHORTCUT, DOUBT):
        yield from _harm(cards[0]) if cards else ()
    elif verdict.outcome == NONE_FOUND:
        yield "No test has shown any harm, which is no proof that there is none."
    if len(verdict.classes) > 2:
        counts = Counter(each["outcome"] for each in verdict.classes)
        if parts := [f"a {x} for {counts[x]:,}" for x in (SHORTCUT, DOUBT) if counts[x]]:
            nouns = run.plan.task.words.nouns
            yield f"There is {listed(parts)} of the {len(verdict.classes):,} {nouns}."


def _harm(card: Card) -> Iterator[str]:
    if rare := [each for each in card.groups if each["is_rare"] and each["images"]]:
        right = round(sum(each["accuracy"] * each["images"] for each in rare))
        yield (
            f"In {counted(sum(each['images'] for each in rare), 'image')}, {card.name} is missing "
            f"or misleads, and there the model gets {right or 'none'} right."
        )
    elif card.state == SHORTCUT:
        yield f"Expect wrong answers wherever {card.name} is missing or misleads."
    else:
        yield "Until the doubt is cleared up, it may do worse than that on new images."


def _class_rows(run: StoredRun, verdict: Verdict, cards: list[Card]) -> list[dict[str, Any]]:
    """Describe every class, the worst first. Two need no table."""
    if run.plan.n_classes <= 2:
        return []
    outcomes = {each["name"]: each["outcome"] for each in verdict.classes}
    causes: dict[str, dict[str, Card]] = defaultdict(dict)
    for card in (each for each in cards if each.state in (SHORTCUT, DOUBT, OPEN)):
        for name in card.classes if card.findings[0].name else ():
            causes[name].setdefault(card.name, card)
    groups = run.groups()
    errors = (run.is_wrong().astype(float) @ groups) / groups.sum(axis=0).clip(1)
    rows = [
        {"name": name, "outcome": outcomes.get(name, UNTESTED), "facts": facts}
        for name, facts in zip(run.plan.class_names, run.answers.class_facts(), strict=True)
    ]
    order = np.lexsort((-errors, [CLASS_OUTCOMES.index(row["outcome"]) for row in rows]))
    return [
        row | {"word": _CLASS_WORDS[row["outcome"]], "causes": [*causes[row["name"]].values()]}
        for row in map(rows.__getitem__, order)
    ]
