"""The record of the images that weights were trained on.

Whoever has it can test whether an image was among them, and weights get handed on. So it is a file
of its own, beside the weights.
"""

import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from eclad_rapids._files import replacing
from eclad_rapids._progress import log
from eclad_rapids._remote import local_file
from eclad_rapids.errors import InputError, first_line


class TrainingRecord(NamedTuple):
    """Holds the digests of images."""

    trained_on: tuple[int, ...] | None = None  # None if the training was not by `train`
    repaired_on: tuple[int, ...] = ()

    @property
    def digests(self) -> list[int]:
        return [*(self.trained_on or ()), *self.repaired_on]


def record_path(weights: Path) -> Path:
    return weights.with_name(f"{weights.name}.trained-on.json")


def _hash_of(weights: Path) -> str:
    with weights.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_record(weights: Path, record: TrainingRecord) -> None:
    with replacing(record_path(weights)) as partial:
        partial.write_text(json.dumps({"weights": _hash_of(weights)} | record._asdict()))


def read_record(weights: Path) -> TrainingRecord | None:
    """Read the record beside some weights, if there is one and it is theirs."""
    if not (path := local_file(record_path(weights))).is_file():
        return None
    try:
        document = json.loads(path.read_bytes())
        own, trained_on = document["weights"], document["trained_on"]
        record = TrainingRecord(trained_on and tuple(trained_on), tuple(document["repaired_on"]))
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged: {first_line(error)}. Restore it from a copy, or delete it."
        ) from error
    if own != _hash_of(weights):
        log.warning("%s is the record of other weights, and so is not used.", path)
        return None
    return record
