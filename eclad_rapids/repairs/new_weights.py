"""The file that a repair writes: keeping it clear of the user's files, and loading it again."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from eclad_rapids._files import make_folder
from eclad_rapids._progress import quiet
from eclad_rapids.errors import InputError
from eclad_rapids.images.sources import ImageFiles
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.models.state_keys import load_state, matched_state
from eclad_rapids.models.tracing import trace
from eclad_rapids.models.weights import CARD_ATTRIBUTE, WeightsFile
from eclad_rapids.models.weights_layout import WeightsLayout
from eclad_rapids.options.choices import WEIGHTS_SUFFIXES
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.repairs.results import check_store_of
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.store.group import read_attributes


class NewWeights:
    """Writes and loads the repaired weights of the `old` model. A bad path is refused at once."""

    def __init__(self, path: Path, old: Inputs, run: StoredRun, *, overwrite: bool) -> None:
        self.path = path
        self._old = old
        self._run = run
        if path.suffix.lower() not in WEIGHTS_SUFFIXES or path.is_dir():
            raise InputError(
                f"--out must be a file that ends in {', '.join(WEIGHTS_SUFFIXES)}, not {path}."
            )
        self._refuse_originals()
        self._earlier = None if overwrite else self._earlier_record()
        make_folder(path.parent)
        self._layout = WeightsLayout.of(old.source, old.module, path)

    def _refuse_originals(self) -> None:
        old, store = self._old.card.weights, check_store_of(self.path)
        if old is not None and str(self.path.resolve()) in (old, old.rpartition(":")[0]):
            raise InputError(
                f"{self.path} holds the old weights, which stay. Choose another --out."
            )
        if store.resolve() == self._run.path.resolve():
            raise InputError(f"The fresh check would replace {store}. Choose another --out.")
        if store.exists() and read_attributes(store) is None:
            raise InputError(f"{store} is in the way of the fresh check. Choose another --out.")

    def _earlier_record(self) -> dict[str, Any] | None:
        """Return the record of this run's repair that the file holds. Refuse any other file."""
        store = check_store_of(self.path)
        if not self.path.exists():
            if store.exists():
                raise _exists(store)
            return None
        try:
            records = WeightsFile.read(self.path).repairs
        except InputError as error:
            raise _exists(self.path) from error
        if not records or records[-1]["run"] != self._run.store.identity:
            raise _exists(self.path)
        return records[-1]

    def already_hold(self, record: dict[str, Any]) -> bool:
        """Say whether an earlier call has written these weights. Refuse to replace any others."""
        if self._earlier is not None and self._earlier | {"outcome": None} != record:
            raise _exists(self.path)
        return self._earlier is not None

    def write(self, module: nn.Module, record: dict[str, Any], digests: np.ndarray) -> None:
        """Write a module's weights, the repair's record, and the digests of its training images."""
        card = replace(self._old.card, repairs=(*self._old.card.repairs, record))
        if card.trained_on is not None and isinstance(self._old.images, ImageFiles):
            card = replace(
                card, trained_on=tuple(dict.fromkeys([*card.trained_on, *digests.tolist()]))
            )
        self._layout.write(module, card)

    def load(self) -> Inputs:
        """Load the file as a user would, so that the proof is of what they get."""
        old, plan, weights = self._old, self._run.plan, self._layout.weights
        with quiet():
            if isinstance(old.source.model, nn.Module):
                file, module = WeightsFile.read(weights), copy.deepcopy(old.module)
                state, _ = matched_state(module, file.state(), weights)
                load_state(module, state, weights, old.card.name)
                card = replace(file.card or old.card, weights=str(weights), repairs=file.repairs)
                setattr(module, CARD_ATTRIBUTE, card)
                source = ModelSource(module)
            else:
                source = ModelSource(old.source.model, weights)
            module, card = source.load()
        traced = trace(module, plan.preprocessing, location=plan.logit_location)
        return replace(old, source=source, module=module, card=card, trace=traced)


def _exists(path: Path) -> InputError:
    return InputError(f"{path} exists. Choose another --out, or add --overwrite to replace it.")
