"""The file that a repair writes: keeping it clear of the user's files, and loading it again."""

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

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
        self._overwrite = overwrite
        self._earlier = self._earlier_record()
        if self._earlier is None:
            self._allow_replacing(path, check_store_of(path))
        make_folder(path.parent)
        self._layout = WeightsLayout.of(old.source, old.module, path)

    def _refuse_originals(self) -> None:
        own, store = str(self.path.resolve()), check_store_of(self.path)
        for old in (self._old.card.weights, self._run.attributes["model"]["weights"]):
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

    def _earlier_record(self) -> dict[str, Any] | None:
        """Return the record of a repair of this run, if the file holds one."""
        try:
            records = WeightsFile.read(self.path).repairs
        except InputError:  # It is missing, or is no weights file.
            return None
        return records[-1] if records and records[-1]["run"] == self._run.store.identity else None

    def already_hold(self, record: dict[str, Any]) -> bool:
        """Say whether an earlier call has written these weights. Refuse to replace any others."""
        if self._earlier == record:  # It was interrupted before it had an outcome.
            return True
        if self._earlier and self._earlier | {"outcome": None} == record:
            return not self._overwrite
        self._allow_replacing(self.path)
        return False

    def write(self, module: nn.Module, record: dict[str, Any]) -> None:
        """Write a module's weights, and the repair's record."""
        card = replace(self._old.card, repairs=(*self._old.card.repairs, record))
        if card.trained_on is not None and isinstance(self._old.images, ImageFiles):
            digests = dict.fromkeys([*card.trained_on, *record["trained_on"]])
            card = replace(card, trained_on=tuple(digests))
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
