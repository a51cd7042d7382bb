"""Records of finished work, from which an interrupted run resumes."""

import hashlib
import shutil
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._checksums import append_checksum, is_intact
from eclad_rapids._fallbacks import Fallback, collecting_fallbacks
from eclad_rapids._files import flush_folder, replacing
from eclad_rapids._progress import log
from eclad_rapids.errors import StoreError, some_of
from eclad_rapids.store.group import JOURNAL_FOLDER, Store

Record = Mapping[str, Any]
"""Named arrays and numbers."""

_REVISION = 1  # raised whenever a stage records other things, so that older work is done again


def joined(records: Iterable[Record]) -> dict[str, np.ndarray]:
    """Concatenate the arrays that records hold under one name."""
    records = list(records)
    names = dict.fromkeys(name for record in records for name in record)
    return {name: np.concatenate([r[name] for r in records if name in r]) for name in names}


@dataclass(frozen=True)
class Journal:
    """A folder of records of finished work, with one checksummed file for each.

    A file appears whole or not at all, and only after the work's own writes.
    """

    folder: Path

    @classmethod
    def of(cls, store: Store) -> "Journal":
        return cls(store.path / JOURNAL_FOLDER)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def __contains__(self, name: str) -> bool:
        return self._path(name).is_file()

    def names(self) -> list[str]:
        paths = (*self.folder.glob("*.npz"), *self.folder.glob("*/*.npz"))
        return sorted(path.relative_to(self.folder).with_suffix("").as_posix() for path in paths)

    def save(self, name: str, record: Record) -> None:
        with replacing(self._path(name)) as partial, partial.open("wb+") as file:
            np.savez(file, **record, _revision=_REVISION)
            append_checksum(file)  # A zip file's own checksums do not cover its directory.

    def get(self, name: str) -> Record | None:
        """Load a record, or return None if it is missing, damaged or of another revision."""
        if not is_intact(path := self._path(name)):
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                record = dict(arrays)
        except (zipfile.BadZipFile, FileNotFoundError, ValueError, EOFError, RuntimeError):
            return None
        return record if record.pop("_revision", None) == _REVISION else None

    def load(self, name: str) -> Record:
        if (record := self.get(name)) is None:
            raise StoreError(
                f"{self._path(name)} is damaged. Run the same command again to redo its work."
            )
        return record

    def damaged(self) -> list[str]:
        """Read every record, and name those that cannot be used."""
        return [name for name in self.names() if self.get(name) is None]

    def forget(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)
        flush_folder(self._path(name).parent)

    def forget_damaged(self, names: Sequence[str]) -> None:
        if names:
            log.warning("Doing again the work of damaged or outdated records: %s", some_of(names))
        for name in names:
            self.forget(name)

    def once(self, name: str, work: Callable[[], Record]) -> Record:
        """Return a step's record, and call `work` to make it if the journal has none.

        The records of the step's blocks are then deleted.
        """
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
