"""What one test did, for a reader with no time: a sentence, and two pictures that show it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from eclad_rapids.checks.finding import Finding
from eclad_rapids.checks.registry import CHECKS
from eclad_rapids.experiments.edit import FRAME, MASKS, PATTERN, frame_mask
from eclad_rapids.experiments.effects import Effect
from eclad_rapids.report.pictures import changed_region, fine_uri, outlined_figure
from eclad_rapids.report.stored_pairs import Variant
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import SUSPECT


def _in_comparison(count: int, other: int) -> str:
    steps = {0: "none", 1 / 3: "far fewer", 3 / 4: "fewer", 1: "about as many"}
    return next((word for share, word in steps.items() if count <= share * other), "more")


@dataclass(frozen=True)
class Demonstration:
    """Tells the stronger direction of a finding's test."""

    run: StoredRun
    finding: Finding
    test: Effect
    variants: list[Variant]  # none if the store has no picture of it

    @property
    def _is_on_whole_image(self) -> bool:
        return any(self.test.edit in check.edit_keys for check in CHECKS)

    @property
    def _takes_no_donor(self) -> bool:
        return self._is_on_whole_image and self.test.takes_no_donor

    @property
    def _is_overlay(self) -> bool:
        """Whether the test adds a suspect to both images, and so has no outline of it."""
        return self.finding.kind == SUSPECT and all(each.mask is None for each in self.variants)

    @property
    def _counts(self) -> tuple[int, int]:
        """How many answers the edit changes, and how many its sham does."""
        direction = self.test.paste if self.test.start else self.test.take_out
        shares = np.nan_to_num([direction.raw_flips.mean, direction.sham_flips.mean])
        flips, sham_flips = (shares * self.test.pairs).round().astype(int).tolist()
        return flips, sham_flips

    @property
    def _blames_sham(self) -> bool:
        """Whether the finding is about the sham, as when resizing alone changes the answers."""
        return self._takes_no_donor and self._counts[1] >= self._counts[0]

    def _edit(self) -> tuple[str, str]:
        """Return what we did, and the caption of the picture that it gave."""
        name, is_paste = re.sub(r" \(.*", "", self.finding.name), bool(self.test.start)
        name = "the edges" if self.test.edit == FRAME else name
        if self.test.edit == MASKS:
            return "took the marked region out", "Marked region taken out"
        if self._takes_no_donor:
            return f"tried {name}", f"With {name}"
        action = ("added it", "With it added")
        if not (is_paste or self._is_overlay):
            action = ("took it out", "With it taken out")
        if not self._is_on_whole_image:
            return action
        if self.finding.part_of:  # The test of the whole image has caught all of a smaller thing.
            return f"{action[0]} by swapping {name}", action[1]
        donor = f"an image of “{self.finding.classes[0]}”" if is_paste else "another kind of image"
        return f"swapped {name} with {donor}", f"With {name} swapped"

    def sentence(self) -> str:
        """Say what we did and what came of it, with two numbers at most."""
        (count, sham), n = self._counts, self.test.pairs
        named = "".join(f" “{name}”" for name in self.finding.classes[:1])
        result = f"turned to{named}" if self.test.start else f"{named} changed".lstrip()
        ending = f", while a harmless edit changed {_in_comparison(sham, count)}"
        if self.test.edit == MASKS:
            result, count, ending = f"{named} stayed".lstrip(), n - count, ""
        elif self._blames_sham:
            count, ending = sham, ""
        tries = f"all {n:,}" if count == n else f"{count:,} of {n:,}" if count else f"none of {n:,}"
        tries = f"{tries} tries" if n > 1 else f"{'the' if count else 'not even the'} one try"
        return f"When we {self._edit()[0]}, the answer {result} in {tries}{ending * bool(count)}."

    def pair(self) -> list[dict[str, Any]]:
        """Return an image and its edit, each with what the model says."""
        if len(self.variants) <= (edited := self.test.start + 1 + self._blames_sham):
            return []
        shown = self.variants[self.test.start], self.variants[edited]
        is_flip = {each.wins for each in shown} == {True, False}
        captions = ["As it is", self._edit()[1]]
        if not is_flip and self._counts[self._blames_sham] and self.test.edit != MASKS:
            captions[0] += ", in another try"  # An older audit kept a typical pair, flip or not.
        return [
            {"src": fine_uri(each.pixels), "caption": caption, "answer": self._says(each, is_flip)}
            for each, caption in zip(shown, captions, strict=True)
        ]

    def _says(self, variant: Variant, is_flip: bool) -> str:
        """Give the model's answer. Where that stays, its odds show how far it has moved."""
        plan, (about, chance) = self.run.plan, variant.reading or ("", "")
        if variant.wins is None or not self.finding.classes:
            return f"“{about}”: {chance}"
        says = f"Says “{(name := self.finding.classes[0])}”"
        if not variant.wins:
            is_either = plan.task.are_opposites(plan.n_classes) and (
                self.run.attributes["model"]["n_outputs"] <= 2 or plan.task.gives == "features"
            )
            says = f"Does not say “{name}”"
            if is_either or plan.task.classes_per_target == 2:
                says = f"Says “{plan.class_names[plan.class_names.index(name) ^ 1]}”"
        of_what = "" if f"Says “{about}”" == says else f"“{about}”: "
        return says if is_flip else f"{says} ({of_what}{chance})"

    def outlined(self) -> dict[str, Any] | None:
        """Return a picture with a line around what the test edits."""
        if len(self.variants) < 2:
            return None
        first, edited = self.variants[:2]
        pixels, mask = first.pixels, first.mask
        if self.test.edit == FRAME:
            mask = frame_mask(*pixels.shape[:2]) if mask is None else mask
        elif self._is_on_whole_image and self.test.edit != PATTERN:
            mask = None
        elif mask is None:
            mask = changed_region(pixels, edited.pixels)
            pixels = edited.pixels if self._is_overlay else pixels
        figure = outlined_figure(pixels, mask)
        return figure | {"caption": "The marked region"} if self.test.edit == MASKS else figure
