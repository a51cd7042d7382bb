"""What the trials of one *test* showed. A test is one edit, tried on one class or one concept.

An effect is a change in log-odds, as a share of the mean gap between the two images of a pair. So
1 means that what was exchanged alone accounts for the difference between them.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.runs.outcomes import EXPERIMENTS, MEASURES

Test = tuple[str, int]
"""An edit's key, and its *target*: the position of a class, or a concept's number."""


class Estimate(NamedTuple):
    """Holds a measured value with two intervals.

    An alarm rests on `least` and `most`, which allow for the number of tests. The 95% interval
    from `low` to `high` is enough to rule a thing out, since more tests make no miss likelier.
    """

    mean: float
    low: float
    high: float
    least: float
    most: float

    @classmethod
    def exactly(cls, value: float) -> "Estimate":
        return cls(value, value, value, value, value)


class Direction(NamedTuple):
    """Holds what an edit did in one direction: taken out of an image, or pasted into another."""

    effect: Estimate  # beyond the sham's
    raw_effect: Estimate
    flips: Estimate  # the share of changed answers, less the sham's
    raw_flips: Estimate
    sham_flips: Estimate
    is_real: bool  # whether chance cannot explain the effect, counting only independent images
    flips_are_real: bool
    shift: float  # the mean size of the change in log-odds
    sham_shift: float


class Effect(NamedTuple):
    """Holds the result of one test."""

    edit: str
    target: int
    pairs: int
    units: int  # how many of the images that have the thing are independent
    paste: Direction
    take_out: Direction
    is_marked: bool = False  # whether what masks mark lies in the frames
    clear: float = 1  # the share in whose frames lies nothing that roams

    @property
    def topic(self) -> str:
        """The name under which a store keeps its pictures."""
        return f"{self.edit}/{self.target}"

    @property
    def test(self) -> Test:
        return self.edit, self.target

    @property
    def directions(self) -> tuple[Direction, Direction]:
        return self.paste, self.take_out

    @property
    def strongest(self) -> Direction:
        """The direction that flips more answers beyond its sham, of those that flip any."""

        def rank(each: Direction) -> tuple[bool, float]:
            return each.raw_flips.mean + each.sham_flips.mean > 0, each.flips.mean

        return max(self.take_out, self.paste, key=rank)

    @property
    def takes_no_donor(self) -> bool:
        return math.isnan(self.paste.effect.mean) and math.isnan(self.take_out.effect.mean)

    @property
    def start(self) -> int:
        """The position among the `VARIANTS` of the image that the `strongest` edit starts from."""
        return 3 if self.strongest is self.paste and self.edit != MASKS else 0

    def figures(self) -> dict[str, Any]:
        """Return the `MEASURES` of both directions, under names such as `paste_flips`."""
        figures: dict[str, Any] = {"pairs": self.pairs}
        for name, each in zip(EXPERIMENTS, self.directions, strict=True):
            values = (*each.effect[:3], each.raw_flips.mean, each.sham_flips.mean)
            for measure, value in zip(MEASURES, values, strict=True):
                figures[f"{name}_{measure}"] = None if math.isnan(value) else value
        return figures

    @classmethod
    def of_summary(cls, edit: str, target: int, figures: Mapping[str, Any]) -> "Effect":
        """Read the `figures` of an audit that stored no trials, which count as they stand."""

        def direction(name: str) -> Direction:
            values = (figures.get(f"{name}_{measure}") for measure in MEASURES)
            mean, low, high, raw, sham = (math.nan if v is None else v for v in values)
            effect = Estimate(mean, low, high, mean, mean)
            net, gross, shams = map(Estimate.exactly, (raw - sham, raw, sham))
            return Direction(effect, effect, net, gross, shams, low > 0, True, math.nan, math.nan)

        paste, take_out = map(direction, EXPERIMENTS)
        frames = bool(figures.get("is_marked")), figures.get("clear_frames", 1)
        return cls(edit, target, figures["pairs"], figures["pairs"], paste, take_out, *frames)
