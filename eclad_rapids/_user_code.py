"""Running a function from a Python file that the user has named."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from eclad_rapids.errors import InputError, first_line


@contextmanager
def blaming(what: object) -> Iterator[None]:
    """Turn an error in the user's code into a message that says where it came from."""
    try:
        yield
    except Exception as error:
        raise InputError(
            f"{what} raised {type(error).__name__}: {first_line(error)}. Fix it and run again."
        ) from error


def defined_in(path: Path, name: str, option: str) -> Any:
    """Run a file, and return what it calls `name`, or None."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Check the path given to {option}.")
    # As for a script, the file's neighbours can be imported.
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)
    with blaming(path):
        return runpy.run_path(str(path)).get(name)
