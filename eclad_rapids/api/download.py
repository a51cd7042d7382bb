"""Downloading the reference networks ahead of a check."""

from pathlib import Path

from eclad_rapids._files import StrPath
from eclad_rapids.errors import InputError
from eclad_rapids.references.files import download_references


def download(out: StrPath | None = None) -> list[Path]:
    """Download the reference networks, which find and name things. They take 0.9 GB.

    Parameters
    ----------
    out : str or PathLike, default=None
        Also copy them into this folder, which `references` then takes on a node without internet.

    Returns
    -------
    list of pathlib.Path
        The folder of each network.

    Raises
    ------
    RunError
        If the Hugging Face hub cannot be reached.

    Examples
    --------
    >>> [(folder / "model.safetensors").is_file() for folder in eclad.download()]
    [True, True]
    """
    if out is not None and Path(out).is_file():
        raise InputError(f"--out takes a folder, and {out} is a file. Choose another path.")
    return list(download_references(None if out is None else Path(out).absolute()))
