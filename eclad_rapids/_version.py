"""Telling one state of this package from another."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.3.0"


@cache
def source_fingerprint() -> str:
    """Return a hash of the package's code, which can change while the version does not."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
