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
    """A journal with a record for each finished image.

    `key` stands for everything other than the image that decides its results.
    """

    def __init__(self, out: Path, key: str) -> None:
        self._out = out
        self._key = key
        self._journal = Journal(out / _FOLDER)

    def begun(self) -> set[str]:
        """Return the images that an earlier attempt set out to explain.

        Their result files are that attempt's, and not the user's, so they may be replaced.
        """
        saved = self._journal.get(self._record_name(_BEGUN))
        return set() if saved is None else set(saved["names"].tolist())

    def begin(self, names: Sequence[str]) -> None:
        """Add `names` to the images that `begun` returns."""
        all_names = set(names) | self.begun()
        self._journal.save(self._record_name(_BEGUN), {"names": np.array(list(all_names))})

    def is_done(self, name: str, source: Path) -> bool:
        """Say whether an image has a record, and neither it nor its results have changed since."""
        if (saved := self._journal.get(self._record_name(f"image {name}"))) is None:
            return False
        files = [source, *(self._out / file for file in saved["files"].tolist())]
        return all(map(Path.is_file, files)) and _checksums(files) == saved["checksums"].tolist()

    def save(self, name: str, source: Path, files: Sequence[Path], result: dict[str, Any]) -> None:
        """Record an image's result, with the checksums of its source and of the files written."""
        record = {
            "files": np.array([str(file.relative_to(self._out)) for file in files]),
            "checksums": _checksums([source, *files]),
            "result": json.dumps(result),
        }
        self._journal.save(self._record_name(f"image {name}"), record)

    def result(self, name: str) -> dict[str, Any]:
        return json.loads(str(self._journal.load(self._record_name(f"image {name}"))["result"]))

    def finish(self) -> None:
        """Delete the journal."""
        shutil.rmtree(self._journal.folder)

    def _record_name(self, title: str) -> str:
        return hashlib.sha256(json.dumps([self._key, title]).encode()).hexdigest()[:32]


def _checksums(files: Sequence[Path]) -> list[int]:
    found = []
    for path in files:
        with path.open("rb") as file:
            found.append(checksum(file))
    return found
