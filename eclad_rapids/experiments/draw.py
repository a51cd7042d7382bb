"""The order in which tests draw a run's images, and the pairs for edits of the whole image.

Such a pair is drawn at random and not for its likeness, so an aspect that is unrelated to the class
has no net effect. Classes are the model's answers here, since it is on trial.
"""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from eclad_rapids.execution.kept_images import drawing_order
from eclad_rapids.experiments.edit import PATTERN
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.experiments.trials import pair_table
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.tasks.answers import UNCLEAR

_MAX_PARTNERS = 512  # that the regions of all images are exchanged with
_PATTERN_IMAGES, _FOR_ALL_PATTERNS = (24, 48), 960


class Schedule(NamedTuple):
    """Holds all the pairs that one test may draw, in their order."""

    per_lap: int  # after which it comes back to the first image, with another donor
    length: int
    pairs: Callable[[np.ndarray], pd.DataFrame]  # for some turns


class Sides(NamedTuple):
    """Holds the images that the model gives a class and those that it does not, each in turn."""

    own: np.ndarray
    others: np.ndarray


class Draw:
    """Ranks a run's images at random. Every test takes the first that suit it.

    So the tests share their images, which are then decoded once. A unit's first image goes before
    any unit's second, so that a test's first pairs are independent.
    """

    def __init__(
        self, run: StoredRun, units: np.ndarray, audited: np.ndarray, limits: Limits, *, only: bool
    ) -> None:
        """With `only`, no image is drawn besides the `audited` ones."""
        self.run, self.units, self.audited, self.limits = run, units, audited, limits
        order = drawing_order(run.plan.settings.seed, audited if only else run.plan.n_images)
        repeats = _repeats(units[order], run.answers.main_outputs()[order])
        self.order = order[np.argsort(repeats, kind="stable")]
        self.rank = np.full(run.plan.n_images, np.inf)
        self.rank[self.order] = np.arange(len(order))
        self._queues: dict[int | None, tuple[np.ndarray, dict[int, np.ndarray]]] = {}

    def _by_answer(self, output: int) -> tuple[np.ndarray, dict[int, np.ndarray]]:
        """Return the first images with each answer about an output: together, and by answer."""
        key = None if self.run.plan.task.is_exclusive else output
        if key not in self._queues:
            kinds = self.run.answers.sides(output)[self.order]
            is_kept = (_repeats(kinds) <= self.limits.max_pairs) & (kinds != UNCLEAR)
            is_kept &= pd.Series(kinds).duplicated(keep=False).to_numpy()  # A sham needs a second.
            images = self.order[is_kept]
            places = pd.Series(images).groupby(kinds[is_kept]).indices
            self._queues[key] = images, {kind: images[rows] for kind, rows in places.items()}
        return self._queues[key]

    def sides(self, target: int) -> Sides:
        """Return the images that the tests of a class draw from."""
        output, most = self.run.plan.class_outputs[target], self.limits.max_pairs
        images, by_answer = self._by_answer(output)
        own, first = by_answer.get(output, images[:0]), images[: 2 * most + 1]
        return Sides(own[:most], first[~np.isin(first, own)][:most])

    def are_enough(self, sides: Sides) -> bool:
        """Say whether images are many enough for a test. Copies and groups count once."""
        fewest = self.limits.min_units
        return len(np.unique(self.units[sides.own])) >= fewest and len(sides.others) >= fewest

    def pattern_images(self, target: int, turn: int) -> Sides:
        """Return the images from which a class's fixed pattern is taken, for the pair at a turn."""
        sides = _half(self.sides(target), turn + 1)
        wanted = np.clip(_FOR_ALL_PATTERNS // self.run.plan.n_classes, *_PATTERN_IMAGES)
        count = min(wanted, *map(len, sides))
        return Sides(sides.own[:count], sides.others[:count])

    @cached_property
    def partners(self) -> np.ndarray:
        """The sorted positions of the images that regions are exchanged with.

        They are about as many as are audited. Of many classes, each comes with two images or none.
        """
        kinds = self.run.answers.main_outputs()[self.order]
        turns = (pd.factorize(kinds)[0], _repeats(kinds) // 2)
        return np.sort(self.order[np.lexsort(turns)][: min(len(self.audited), _MAX_PARTNERS)])

    def length(self, n_images: int) -> int:
        return min(self.limits.max_pairs, self.limits.max_partners * n_images)

    def exchanges(self, edit: str, target: int, sides: Sides) -> Schedule:
        """Pair the two sides in turn. Each image's sham takes from a later one with its answer."""
        own, others = sides
        output = self.run.plan.class_outputs[target]

        def pairs(turns: np.ndarray) -> pd.DataFrame:
            laps = turns // len(own)
            # Without the shift, the same two images would meet again.
            shifted = turns + turns // math.lcm(len(own), len(others))
            images, donors = own[turns % len(own)], others[shifted % len(others)]
            return pair_table(
                edit=edit,
                target=target,
                turn=turns,
                output=output,
                image=images,
                donor=donors,
                image_sham=self._alike(output, own, images, laps),
                donor_sham=self._alike(output, others, donors, turns // len(others)),
                unit=self.units[images],
                donor_unit=self.units[donors],
            )

        length = min(self.length(len(own)), len(own) * len(others))
        return Schedule(min(len(own), len(others)), length, pairs)

    def pattern_exchanges(self, target: int, sides: Sides) -> Schedule:
        """Pair within two halves of the images in turn. Each gets its pattern from the other.

        The images that a pattern came from differ in it even if it is noise, and no sham would.
        """
        halves = [self.exchanges(PATTERN, target, _half(sides, half)) for half in range(2)]

        def pairs(turns: np.ndarray) -> pd.DataFrame:
            parts = (turns[turns % 2 == half] for half in range(2))
            both = zip(halves, parts, strict=True)
            return pd.concat(half.pairs(own // 2).assign(turn=own) for half, own in both)

        length = min(self.limits.max_pairs, 2 * halves[1].length + len(sides.own) % 2)
        return Schedule(min(map(len, sides)), length, pairs)

    def _alike(
        self, output: int, side: np.ndarray, images: np.ndarray, laps: np.ndarray
    ) -> np.ndarray:
        """Return for each image another with the same answer, from its own side if that has one."""
        kinds, by_answer = self.run.answers.sides(output), self._by_answer(output)[1]
        found, side_kinds = np.empty_like(images), kinds[side]
        for kind in np.unique(kinds[images]).tolist():
            queue, rows = side[side_kinds == kind], kinds[images] == kind
            queue = queue if len(queue) > 1 else by_answer[kind]
            places = (queue == images[rows, None]).argmax(axis=1)
            found[rows] = queue[(places + 1 + laps[rows] % (len(queue) - 1)) % len(queue)]
        return found

    def changes(self, edit: str, target: int) -> Schedule:
        """Take a class's images in turn, for an edit that needs no donor."""
        own, output = self.sides(target).own, self.run.plan.class_outputs[target]
        population = float(np.count_nonzero(self.run.answers.sides(output)[self.order] == output))

        def pairs(turns: np.ndarray) -> pd.DataFrame:
            test = {"edit": edit, "target": target, "output": output, "population": population}
            return pair_table(**test, turn=turns, image=own[turns], unit=self.units[own[turns]])

        return Schedule(len(own), len(own), pairs)

    def regions(self, edit: str, target: int, images: np.ndarray, outputs: np.ndarray) -> Schedule:
        """Take images that hold a region in turn. The workers choose their donors."""
        order = np.argsort(self.rank[images], kind="stable")[: self.limits.max_pairs]

        def pairs(turns: np.ndarray) -> pd.DataFrame:
            rows = order[turns % len(order)]
            drawn = {"image": images[rows], "output": outputs[rows]}
            return pair_table(
                edit=edit, target=target, turn=turns, unit=self.units[images[rows]], **drawn
            )

        return Schedule(len(order), self.length(len(order)), pairs)


def _half(sides: Sides, turn: int) -> Sides:
    return Sides(*(images[turn % 2 :: 2] for images in sides))


def _repeats(*keys: np.ndarray) -> np.ndarray:
    """Count for each row how many earlier ones have the same keys."""
    return pd.Series(keys[0]).groupby(list(keys)).cumcount().to_numpy()
