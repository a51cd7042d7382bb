"""The file that a repair writes: keeping it clear of the user's files, and loading it again."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._files import make_folder
from eclad_rapids._progress import quiet
from eclad_rapids.checks.guesses import guess_in
from eclad_rapids.errors import InputError
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.state_keys import load_state, matched_state
from eclad_rapids.models.tracing import trace
from eclad_rapids.models.training_record import record_path
from eclad_rapids.models.weights import CARD_ATTRIBUTE, WeightsFile
from eclad_rapids.models.weights_layout import WeightsLayout
from eclad_rapids.options.choices import WEIGHTS_SUFFIXES
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.repairs.conclusion import PASSES
from eclad_rapids.repairs.paths import check_store_of, page_of, rare_groups_of, unproven_weights_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import Store, read_attributes
from eclad_rapids.store.locks import locked, reserved


@contextmanager
def reserving(out: Path) -> Iterator[None]:
    """Keep any other repair from writing these weights, or their check and their page."""
    if out.suffix.lower() not in WEIGHTS_SUFFIXES or out.is_dir():
        raise InputError(
            f"--out must be a file that ends in {', '.join(WEIGHTS_SUFFIXES)}, not {out}."
        )
    make_folder(out.parent)
    with reserved(out), reserved(page_of(out)):
        yield


class NewWeights:
    """Writes and loads the repaired weights of the `old` model. A bad path is refused at once.

    Until they have passed their proof, they are in another file than the one that was asked for.
    """

    def __init__(self, out: Path, old: Inputs, run: StoredRun, *, overwrite: bool) -> None:
        self.out, self._unproven = out, unproven_weights_of(out)
        self.path = self._unproven  # where they are now
        self._old = old
        self._run = run
        self._refuse_originals()
        self._overwrite = overwrite
        self._earlier = {path: self._record_in(path) for path in (self._unproven, out)}
        if not any(self._earlier.values()):
            self._allow_replacing(out, self._unproven, check_store_of(out), rare_groups_of(out))
        self._layout = WeightsLayout.of(old.source, old.module, out)

    def _refuse_originals(self) -> None:
        store = check_store_of(self.out)
        originals = (self._old.card.weights, self._run.attributes["model"]["weights"])
        for old, own in product(originals, (str(p.resolve()) for p in (self.out, self._unproven))):
            if old is not None and own in (old, old.rpartition(":")[0]):
                raise InputError(f"{own} holds the old weights, which stay. Choose another --out.")
        if store.resolve() == self._run.path.resolve():
            raise InputError(f"The fresh check would replace {store}. Choose another --out.")
        if store.exists() and read_attributes(store) is None:
            raise InputError(f"{store} is in the way of the fresh check. Choose another --out.")

    def _allow_replacing(self, *paths: Path) -> None:
        for path in paths:
            if path.exists() and not self._overwrite:
                raise InputError(
                    f"{path} exists. Choose another --out, or add --overwrite to replace it."
                )

    def _record_in(self, path: Path) -> dict[str, Any] | None:
        """Return the record of a repair of this run, if a file holds one."""
        try:
            records = WeightsFile.read(path).repairs
        except InputError:  # It is missing, or is no weights file.
            return None
        return records[-1] if records and records[-1]["run"] == self._run.store.identity else None

    def earlier(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Return an earlier call's record for this request. Refuse to replace other weights."""
        same = {p: old for p, old in self._earlier.items() if old and old | request == old}
        self._allow_replacing(*(path for path in self._earlier if path not in same))
        was_interrupted = self._unproven in same and same[self._unproven]["outcome"] is None
        if not same or (self._overwrite and not was_interrupted):
            return None
        self.path = next(iter(same))
        return same[self.path]

    def write(self, module: nn.Module, record: dict[str, Any], digests: np.ndarray) -> None:
        """Write a module's weights where the outcome in the repair's record says that they go."""
        card, before = self._old.card, self.path
        seen = card.record._replace(repaired_on=(*card.record.repaired_on, *digests.tolist()))
        self.path = self.out if record["outcome"] in PASSES else self._unproven
        self._layout.write(
            self.path, module, replace(card, repairs=(*card.repairs, record), record=seen)
        )
        if record["outcome"] is not None:
            self._tell_fresh_check()
        if self.path != before == self._unproven:  # What has once been delivered stays.
            before.unlink()
            record_path(before).unlink(missing_ok=True)

    def _tell_fresh_check(self) -> None:
        """Let the fresh check's store find the weights, which may have moved since it was made."""
        path, weights = check_store_of(self.out), self._layout.weights(self.path.resolve())
        with locked(path.resolve()):
            store = Store.open_finished(path, writable=True)
            store.update(model=store.attributes["model"] | {"weights": str(weights)})

    def load(self) -> Inputs:
        """Load the file as a user would, so that the proof is of what they get."""
        old, plan, weights = self._old, self._run.plan, self._layout.weights(self.path)
        with quiet():
            if isinstance(old.source.model, nn.Module):
                file, module = WeightsFile.read(weights), copy.deepcopy(old.module)
                state, _ = matched_state(module, file.state(), weights)
                load_state(module, state, weights, old.card.name)
                card = replace(file.card or old.card, weights=str(weights), repairs=file.repairs)
                card = replace(card, record=file.record)
                setattr(module, CARD_ATTRIBUTE, card)
                source = ModelSource(module)
            else:
                source = ModelSource(old.source.model, weights)
            module, card = source.load()
        traced = trace(module, plan.preprocessing, location=plan.logit_location)
        # What was guessed about the old model's input holds for the new one too.
        guessed = [text for text in self._run.attributes["warnings"] if guess_in(text)]
        guessed = [text for text in guessed if guess_in(text) != "repair"]
        old = replace(old, warnings=guessed, assumed=self._run.attributes.get("assumed"))
        return replace(old, source=source, module=module, card=card, trace=traced)
