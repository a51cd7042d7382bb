"""What an interrupted `eclad explain` has written already."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eclad_rapids._checksums import checksum
from eclad_rapids.execution.journal import Journal

_FOLDER, _BEGUN = ".unfinished-explain", "begun"


class Progress:
    """A record for each finished image. `key` stands for all else that decides the results."""

    def __init__(self, out: Path, key: str) -> None:
        self._out, self._key = out, key
        self._journal = Journal(out / _FOLDER)

    def begun(self) -> set[str]:
        """Return the images that an earlier attempt set out to explain, whose files are ours."""
        saved = self._journal.get(self._record(_BEGUN))
        return set() if saved is None else set(saved["names"].tolist())

    def begin(self, names: Sequence[str]) -> None:
        self._journal.save(self._record(_BEGUN), {"names": np.array([*{*names, *self.begun()}])})

    def is_done(self, name: str, source: Path) -> bool:
        """Say whether an image has a record, and neither it nor its results have changed since."""
        if (saved := self._journal.get(self._record(f"image {name}"))) is None:
            return False
        files = [source, *(self._out / file for file in saved["files"].tolist())]
        return all(map(Path.is_file, files)) and _checksums(files) == saved["checksums"].tolist()

    def save(self, name: str, source: Path, files: Sequence[Path], result: dict[str, Any]) -> None:
        record = {
            "files": np.array([str(file.relative_to(self._out)) for file in files]),
            "checksums": _checksums([source, *files]),
            "result": json.dumps(result),
        }
        self._journal.save(self._record(f"image {name}"), record)

    def result(self, name: str) -> dict[str, Any]:
        return json.loads(str(self._journal.load(self._record(f"image {name}"))["result"]))

    def finish(self) -> None:
        shutil.rmtree(self._journal.folder)

    def _record(self, title: str) -> str:
        return hashlib.sha256(json.dumps([self._key, title]).encode()).hexdigest()[:32]


def _checksums(files: Sequence[Path]) -> list[int]:
    found = []
    for path in files:
        with path.open("rb") as file:
            found.append(checksum(file))
    return found
