"""The pictures of single pairs that a run's experiments have kept, with the model's answers."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logit

from eclad_rapids.checks.finding import Finding
from eclad_rapids.experiments.edit import CONCEPT
from eclad_rapids.report.pictures import jpeg_uri, pointed_at
from eclad_rapids.runs.outcomes import tested_in
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import SECTION

_ROOM_BYTES = 2_500_000
_TAKE_OUT_CAPTIONS = ("With the concept", "Taken out", "Sham: taken out elsewhere")


class Variant(NamedTuple):
    """Holds one image of a pair, as it is or edited."""

    caption: str
    pixels: np.ndarray
    mask: np.ndarray | None = None  # of the tested thing
    reading: tuple[str, str] | None = None  # what the model was asked about, and its answer
    wins: bool | None = None  # whether it gives the tested class, if that is known

    def figure(self) -> dict[str, str]:
        """Return what a row of pictures shows of it."""
        pixels = self.pixels if self.mask is None else pointed_at(self.pixels, self.mask)
        answer = "“{}”: {}".format(*self.reading) if self.reading else ""
        return {"src": jpeg_uri(pixels), "caption": self.caption, "answer": answer}


class Room:
    """Lets a page have pictures until they fill so many bytes. The first ones matter most."""

    def __init__(self) -> None:
        self._left = _ROOM_BYTES

    def spent_on(self, draw: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        figures = draw() if self._left > 0 else []
        self._left -= sum(len(each["src"]) for each in figures)
        return figures


class StoredPairs:
    """Reads a run's pictured pairs. Their variants are in the order of `VARIANTS`."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run
        self.room_for_cards, self._room_for_evidence = Room(), Room()
        self._figures: dict[tuple[str, str], list[dict[str, Any]]] = {}

    def figures(self, finding: Finding) -> list[dict[str, Any]]:
        """Draw all the variants that go with a finding, if the page still has room."""
        key = finding.id, finding.text
        if key not in self._figures:  # A page is rendered twice, to learn its size.
            self._figures[key] = self._room_for_evidence.spent_on(
                lambda: [each.figure() for each in self.of_finding(finding)]
            )
        return self._figures[key]

    def of_finding(self, finding: Finding) -> list[Variant]:
        """Return the pair of a finding's test, or the images that go with one on the data."""
        if finding.test is not None and finding.test.edit == CONCEPT:
            return self.by_concept.get(finding.test.target, [])
        of_test = self._by_topic.get(finding.test.topic) if finding.test else None
        return of_test or self._by_topic.get(finding.topic or finding.kind, [])

    @cached_property
    def by_concept(self) -> dict[int, list[Variant]]:
        run, section = self._run, tested_in(self._run.store)
        experiments, arrays = run.summary.experiments, run.attributes["arrays"]
        if experiments is None or f"{section}/pair_concept" not in arrays:
            return {}
        names = ("concept", "pixels", "mask", "odds")
        concepts, pixels, masks, odds = (run.store.read(f"{section}/pair_{n}") for n in names)
        wins = np.full(odds.shape, None)
        if f"{section}/pair_wins" in arrays:
            wins = run.store.read(f"{section}/pair_wins")
        captions, found = _TAKE_OUT_CAPTIONS + run.plan.task.words.paste_captions, {}
        for row, concept in enumerate(concepts.tolist()):
            name = run.plan.class_names[experiments.at[concept, "tested_class"]]
            found[concept] = [
                Variant(caption, pixels[row, i], masks[row] > 0 if i == 0 else None, *answer)
                for i, caption in enumerate(captions)
                for answer in [self._answer(name, float(odds[row, i]), wins[row, i])]
            ]
        return found

    @cached_property
    def _by_topic(self) -> dict[str, list[Variant]]:
        run, found = self._run, defaultdict(list)
        if not (rows := (run.attributes.get(SECTION) or {}).get("figures")):
            return {}
        pixels = run.store.read(f"{SECTION}/figure_pixels")
        masks = np.zeros(pixels.shape[:3], bool)
        if f"{SECTION}/figure_mask" in run.attributes["arrays"]:
            masks = run.store.read(f"{SECTION}/figure_mask") > 0
        for row, picture, mask in zip(rows, pixels, masks, strict=True):
            variant = Variant(row["caption"], picture, mask if mask.any() else None)
            if row["probability"] is not None:
                answer = self._answer(row["about"], logit(row["probability"]), row.get("wins"))
                variant = variant._replace(reading=answer[0], wins=answer[1])
            found[row["topic"]].append(variant)
        return dict(found)

    def _answer(
        self, name: str, odds: float, wins: int | None
    ) -> tuple[tuple[str, str], bool | None]:
        """Return a variant's `reading` and `wins`. An older store has only the odds."""
        task = self._run.plan.task
        has_rivals = task.is_exclusive and self._run.attributes["model"]["n_outputs"] > 2
        if wins is None and (odds > 0 or not has_rivals):  # Among many, a class can win with less.
            wins = odds > 0
        return task.reading(name, odds), None if wins is None else bool(wins)
