"""Running tests in rounds on the workers: each test draws more pairs until its answer is clear."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from eclad_rapids._progress import track
from eclad_rapids.execution.journal import Journal, Record
from eclad_rapids.execution.pools import Session
from eclad_rapids.experiments.draw import Draw, Schedule
from eclad_rapids.experiments.edit import REGION_EDITS
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.loop import run_trials
from eclad_rapids.experiments.partners import choose_donors
from eclad_rapids.experiments.trials import NO_IMAGE, TEST, Trials
from eclad_rapids.experiments.worker import ExperimentWorker

PairTask = Callable[[ExperimentWorker, pd.DataFrame], Record]

_MIN_PAIRS_PER_TASK, _BATCHES_PER_TASK = 128, 4
_PIXELS_PER_TASK = 2**25  # in one image of each pair, which bounds the tasks of large images


def _run_and_record(
    worker: ExperimentWorker, task: PairTask, pairs: pd.DataFrame, journal: Journal, name: str
) -> Record:
    journal.save(name, record := task(worker, pairs))
    return record


@dataclass
class Experiments:
    """Runs tests, and holds the trials and effects of all that it has run.

    Each task's result is recorded under a hash of its pairs, so an interrupted audit resumes.
    """

    workers: Session
    journal: Journal
    draw: Draw
    chance: float  # of a false alarm, for each test and round
    batch_size: int
    trials: Trials = field(default_factory=lambda: Trials.joined(()))
    effects: dict[Test, Effect] = field(default_factory=dict)
    _drawn: dict[Test, int] = field(default_factory=dict)

    def run(
        self,
        description: str,
        schedules: Mapping[Test, Schedule],
        is_open: Callable[[Effect], bool],
    ) -> None:
        """Run each test's first round, and further ones while it `is_open` and has pairs left.

        A test that has run before goes on where it stopped.
        """
        limits = self.draw.limits
        while turns := {
            test: numbers
            for test, schedule in schedules.items()
            if len(numbers := self._next_turns(test, schedule, is_open))
        }:
            tables = [schedules[test].pairs(turns[test]) for test in turns]
            self._drawn |= {test: int(turns[test][-1]) + 1 for test in turns}
            most = max(self._drawn[test] for test in turns)
            title = description + (
                f", with up to {most} pairs" if most > limits.first_pairs else ""
            )
            parts = list(self._tasks(tables))
            if next(iter(turns))[0] in REGION_EDITS:
                parts = self._with_donors(parts)
            records = self.map(title, run_trials, parts)
            new = (Trials(p, r["odds"], r["wins"]) for p, r in zip(parts, records, strict=True))
            self.trials = Trials.joined([self.trials, *new])
            self.effects |= self.trials.of(turns).effects(self.chance)

    def _next_turns(
        self, test: Test, schedule: Schedule, is_open: Callable[[Effect], bool]
    ) -> np.ndarray:
        limits, drawn = self.draw.limits, self._drawn.get(test, 0)
        first = min(limits.first_pairs, schedule.per_lap)
        if not drawn:
            return np.arange(first)
        effect = self.effects.get(test)
        if effect is None or not is_open(effect):
            return np.arange(0)
        return np.arange(drawn, min(2 * drawn, schedule.length, first << limits.rounds - 1))

    def _tasks(self, tables: Sequence[pd.DataFrame]) -> Iterator[pd.DataFrame]:
        """Join whole tests into tasks. Those of one class follow each other, and share images."""
        size = max(_MIN_PAIRS_PER_TASK, _BATCHES_PER_TASK * self.batch_size)
        size, count, waiting = min(size, _PIXELS_PER_TASK // self.draw.run.plan.n_pixels), 0, []
        for table in tables:
            waiting.append(table)
            if (count := count + len(table)) >= size or table is tables[-1]:
                yield pd.concat(waiting, ignore_index=True)
                waiting, count = [], 0

    def _with_donors(self, parts: list[pd.DataFrame]) -> list[pd.DataFrame]:
        """Have the workers choose donors for regions, and drop the pairs that get none."""
        earlier = self.trials.pairs
        rows = earlier.groupby(TEST).indices
        asked = []
        for pairs in parts:
            tests = pairs[TEST].drop_duplicates().itertuples(index=False, name=None)
            history = (earlier.iloc[rows[test]] for test in tests if test in rows)
            asked.append(pd.concat([pairs, *history], ignore_index=True))
        records = self.map("Pairing images", choose_donors, asked)
        paired = (pairs.assign(**record) for pairs, record in zip(parts, records, strict=True))
        kept = (pairs[pairs["donor"] != NO_IMAGE] for pairs in paired)
        return [
            each.assign(donor_unit=self.draw.units[each["donor"]]) for each in kept if len(each)
        ]

    def map(self, description: str, task: PairTask, parts: Sequence[pd.DataFrame]) -> list[Record]:
        """Return `task(worker, pairs)` for each part, from the journal if that has it."""
        hashes = (pd.util.hash_pandas_object(pairs, index=False).to_numpy() for pairs in parts)
        names = [f"{task.__name__}/{hashlib.sha256(each).hexdigest()[:24]}" for each in hashes]
        kept = [self.journal.get(name) if name in self.journal else None for name in names]
        calls = [
            (slot, (task, parts[slot], self.journal, name))
            for slot, name in enumerate(names)
            if kept[slot] is None
        ]
        fresh = self.workers.map_calls(_run_and_record, calls)
        if not parts:
            return []
        return [next(fresh) if r is None else r for r in track(kept, description, len(parts))]
