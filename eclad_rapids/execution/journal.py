"""Records of finished work, from which an interrupted run goes on."""

import hashlib
import os
import shutil
import zipfile
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._fallbacks import Fallback, collecting_fallbacks
from eclad_rapids._files import replacing
from eclad_rapids.errors import StoreError

Record = Mapping[str, Any]
"""Named arrays and numbers."""


@dataclass(frozen=True)
class Journal:
    """One checksummed file per record. It appears whole, after the work's own writes, or not."""

    folder: Path

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def __contains__(self, name: str) -> bool:
        return self._path(name).is_file()

    def save(self, name: str, record: Record) -> None:
        with replacing(self._path(name)) as partial, partial.open("wb") as file:
            np.savez(file, **record)
            file.flush()
            os.fsync(file.fileno())  # Else a power cut could leave the name without the content.

    def load(self, name: str) -> Record:
        try:
            with np.load(self._path(name), allow_pickle=False) as file:
                return dict(file)
        except (zipfile.BadZipFile, ValueError, EOFError) as error:
            raise StoreError(
                f"{self._path(name)} is damaged. Delete that file and run again to redo its work."
            ) from error

    def once(self, name: str, work: Callable[[], Record]) -> Record:
        """The record of a step, doing it if need be. Records of its blocks are then dropped."""
        if name not in self:
            self.save(name, work())
        shutil.rmtree(self.folder / name, ignore_errors=True)
        return self.load(name)

    def recording_fallbacks(self) -> AbstractContextManager[list[Fallback]]:
        """Record each fallback at once, so that a resumed run knows those of earlier attempts."""
        return collecting_fallbacks(self._save_fallback)

    def _save_fallback(self, fallback: Fallback) -> None:
        key = hashlib.sha256(repr(tuple(fallback)).encode()).hexdigest()[:16]
        self.save(f"fallback-{key}", fallback._asdict())

    def fallbacks(self) -> list[Fallback]:
        records = (self.load(path.stem) for path in self.folder.glob("fallback-*.npz"))
        return [Fallback(str(record["kind"]), str(record["message"])) for record in records]
