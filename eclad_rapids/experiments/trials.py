"""The model's answers to edited images, with a row for each pair, and their reduction to effects.

A pair is an `image` that the model gives the class under test, and a `donor` that it does not.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from eclad_rapids.experiments.edit import MASKS
from eclad_rapids.experiments.effects import Direction, Effect, Estimate, Test
from eclad_rapids.experiments.intervals import USUAL_CHANCE, difference_bounds, share_bounds

VARIANTS = ("image", "take_out", "take_out_sham", "donor", "paste", "paste_sham")
"""The images that one pair gives. An edit that takes no donor has only the first three."""

ROLES = ["image", "donor", "image_sham", "donor_sham"]
"""The images that a pair is made from. The last two lend their pixels to the shams."""

TEST = ["edit", "target"]
NO_IMAGE = -1
_DEFAULTS: dict[str, Any] = {
    "edit": "",
    "target": 0,
    "turn": 0,  # the pair's place in the order in which its test draws them
    "output": 0,  # of the model, whose log-odds are read
    **dict.fromkeys(ROLES, NO_IMAGE),
    "unit": 0,  # Images with the same number are not independent.
    "donor_unit": 0,
    "population": np.inf,  # how many different pairs the test could draw
    "is_contested": False,  # whether the donor's own evidence is in the region's place
    "is_marked": False,  # whether what masks mark lies in the frames of its test
    "is_clear": True,  # whether its frames hold nothing that roams
}
_PREFIX = "trial_"


def pair_table(**columns: Any) -> pd.DataFrame:
    """Return a table of pairs, in which the columns that are not given have their defaults."""
    return pd.DataFrame(_DEFAULTS | columns)


def images_by_role(pairs: pd.DataFrame) -> np.ndarray:
    """Return the (pair, role) images. A pair's own image stands in for a role that it lacks."""
    roles = pairs[ROLES].to_numpy()
    return np.where(roles == NO_IMAGE, roles[:, :1], roles)


@dataclass(frozen=True)
class Trials:
    """Holds pairs of images, and the model's answers to each of their `VARIANTS`."""

    pairs: pd.DataFrame  # from `pair_table`
    odds: np.ndarray  # (pair, variant): the log-odds of the pair's output, or NaN
    wins: np.ndarray  # (pair, variant): whether the model gives that output

    @classmethod
    def joined(cls, parts: Iterable["Trials"]) -> "Trials":
        shape = (0, len(VARIANTS))
        none = cls(pair_table(turn=[0])[:0], np.zeros(shape, np.float32), np.zeros(shape, bool))
        every = [part for part in parts if len(part.pairs)] or [none]
        return cls(
            pd.concat([part.pairs for part in every], ignore_index=True),
            np.concatenate([part.odds for part in every]),
            np.concatenate([part.wins for part in every]),
        )

    def of(self, tests: Iterable[Test]) -> "Trials":
        """Return the rows of some tests."""
        is_chosen = pd.MultiIndex.from_frame(self.pairs[TEST]).isin(list(tests))
        pairs = self.pairs[is_chosen].reset_index(drop=True)
        return Trials(pairs, self.odds[is_chosen], self.wins[is_chosen])

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a store keeps, by name."""
        columns = {name: self.pairs[name].to_numpy() for name in _DEFAULTS}
        columns["edit"] = np.array(self.pairs["edit"].tolist(), np.dtypes.StringDType())
        columns |= {"odds": self.odds, "wins": self.wins}
        return {
            _PREFIX + name: values.astype(np.uint8) if values.dtype == bool else values
            for name, values in columns.items()
        }

    @classmethod
    def read(cls, store: Any, section: str) -> "Trials":
        """Read the `arrays` back from a section of a store."""
        names = (*_DEFAULTS, "odds", "wins")
        columns: Any = {name: store.read(f"{section}/{_PREFIX}{name}") for name in names}
        odds, wins = columns.pop("odds"), columns.pop("wins") > 0
        pairs = pd.DataFrame(columns | {"edit": columns["edit"].tolist()})
        return cls(pairs.astype({n: bool for n in _DEFAULTS if n.startswith("is_")}), odds, wins)

    def table(self) -> pd.DataFrame:
        """Return the pairs, with each variant's `_odds` and whether it `_wins`."""
        columns = {f"{name}_odds": self.odds[:, i] for i, name in enumerate(VARIANTS)}
        columns |= {f"{name}_wins": self.wins[:, i] for i, name in enumerate(VARIANTS)}
        return self.pairs.assign(**columns)

    def telling_row(self, effect: Effect) -> int:
        """Return the most typical of those pairs of one test that show what the test has found."""
        start, edited, sham = self.wins[:, effect.start : effect.start + 3].T
        flips, sham_flips = edited != start, sham != start
        if effect.edit == MASKS and flips.mean() < 0.5:  # There, the finding is what survives.
            flips = ~flips
        choices = [flips & ~sham_flips, flips, sham_flips, np.ones_like(flips)]
        if sham_flips.sum() >= flips.sum():  # Then the finding may be about the sham.
            choices[:1] = flips & sham_flips, sham_flips if effect.takes_no_donor else flips
        rows = next(np.flatnonzero(each) for each in choices if each.any())
        changes = np.nan_to_num(self.odds - self.odds[:, [0, 0, 0, 3, 3, 3]])[rows]
        return int(rows[np.linalg.norm(changes - np.median(changes, axis=0), axis=1).argmin()])

    def effects(self, chance: float) -> dict[Test, Effect]:
        """Reduce all tests at once. `chance` is that of a false alarm, which each of them gets."""
        if not len(self.pairs):
            return {}
        groups = self.pairs.groupby(TEST, sort=False)
        tests = groups.ngroup().to_numpy()
        facts = groups.agg(
            pairs=("turn", "size"),
            units=("unit", "nunique"),
            marked=("is_marked", "any"),
            clear=("is_clear", "mean"),
        )
        odds = self.odds.astype(float)
        with np.errstate(invalid="ignore", divide="ignore"):  # What is undefined stays NaN.
            gaps = _means(odds[:, 0] - odds[:, 3], tests)[tests, None]
            pasted = self._direction(tests, gaps, 3, "donor_unit", chance)
            taken_out = self._direction(tests, -gaps, 0, "unit", chance)
        return {
            row.Index: Effect(*row.Index, row.pairs, row.units, *both, row.marked, row.clear)  # type: ignore[call-arg]
            for row, *both in zip(facts.itertuples(), pasted, taken_out, strict=True)
        }

    def _direction(
        self, tests: np.ndarray, gaps: np.ndarray, start: int, unit: str, chance: float
    ) -> list[Direction]:
        """Reduce the edit and the sham of the variant at `start`, for each test."""
        shifts = self.odds[:, start + 1 : start + 3].astype(float) - self.odds[:, [start]]
        raw, sham = (shifts / gaps).T
        # A sham that pushes the other way must not make an effect out of nothing.
        net = raw - np.where(_means(sham, tests)[tests] > 0, sham, 0)
        flips, sham_flips = (self.wins[:, start + 1 : start + 3] != self.wins[:, [start]]).T
        sample = _Sample(tests, self.pairs[unit].to_numpy(), self.pairs["population"], chance)
        effect, is_real = sample.mean(net)
        net_flips, flips_are_real = sample.difference(flips, sham_flips)
        shares = (sample.share(flips), sample.share(sham_flips))
        sizes = (_means(abs(each), tests).tolist() for each in shifts.T)
        columns = (effect, sample.mean(raw)[0], net_flips, *shares, is_real, flips_are_real, *sizes)
        return [Direction(*row) for row in zip(*columns, strict=True)]


def _means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    return np.bincount(groups, values) / np.bincount(groups)


def _squares(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each group's sum of squared deviations from its mean."""
    return np.bincount(groups, (values - _means(values, groups)[groups]) ** 2)


def _estimates(*columns: np.ndarray) -> list[Estimate]:
    return [Estimate(*row) for row in np.column_stack(columns).tolist()]


class _Sample:
    """Estimates values for all tests at once, and answers two questions about each.

    Whether an effect is *real* is a claim about other images too, so each unit counts once. On
    which side of a limit it lies is a claim about these images, which every further pair settles.
    """

    def __init__(
        self, tests: np.ndarray, units: np.ndarray, population: Mapping[int, float], chance: float
    ) -> None:
        self._tests, self._chance = tests, chance
        span = units.max() + 1
        cells, self._cell_of_pair = np.unique(tests * span + units, return_inverse=True)
        self._test_of_cell = cells // span
        self._pairs, self._units = np.bincount(tests), np.bincount(self._test_of_cell)
        # Nothing is left to chance once a test has drawn every pair that there is.
        self._left = np.sqrt((1 - self._pairs / _means(np.asarray(population), tests)).clip(0))

    def mean(self, values: np.ndarray) -> tuple[list[Estimate], list[bool]]:
        """Return the mean over the units with Student's intervals, and whether it is real."""
        by_unit, tests = _means(values, self._cell_of_pair), self._test_of_cell
        mean, units, pairs = _means(by_unit, tests), self._units, self._pairs
        error = np.sqrt(_squares(by_unit, tests) / (units - 1) / units)
        squared_weights = np.bincount(tests, 1 / np.bincount(self._cell_of_pair)) / units**2
        of_pairs = np.sqrt(_squares(values, self._tests) / (pairs - 1) * squared_weights)
        usual = error * stats.t.isf(USUAL_CHANCE, units - 1)
        strict = of_pairs * stats.t.isf(self._chance, pairs - 1)
        is_real = mean > error * stats.t.isf(self._chance, units - 1)
        found = _estimates(mean, mean - usual, mean + usual, mean - strict, mean + strict)
        return found, is_real.tolist()

    def share(self, hits: np.ndarray) -> list[Estimate]:
        share = _means(hits, self._tests)
        chances = (USUAL_CHANCE, self._chance)
        return self._narrowed(share, [share_bounds(share, self._pairs, each) for each in chances])

    def difference(
        self, first: np.ndarray, second: np.ndarray
    ) -> tuple[list[Estimate], list[bool]]:
        """Return by how much more often `first` is true than `second`, and whether that is real."""
        gains, losses = (_means(each, self._tests) for each in (first & ~second, second & ~first))
        chances = (USUAL_CHANCE, self._chance)
        bounds = [difference_bounds(gains, losses, self._pairs, each) for each in chances]
        by_unit = (_means(each, self._cell_of_pair) for each in (first & ~second, second & ~first))
        ahead, behind = (_means(each, self._test_of_cell) for each in by_unit)
        is_real = difference_bounds(ahead, behind, self._units, self._chance)[0] > 0
        return self._narrowed(gains - losses, bounds), is_real.tolist()

    def _narrowed(self, mean: np.ndarray, bounds: list[tuple[Any, Any]]) -> list[Estimate]:
        return _estimates(
            mean, *(mean + (end - mean) * self._left for two in bounds for end in two)
        )
