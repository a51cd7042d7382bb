"""Finding the reference networks' files, and downloading them once."""

import os
import shutil
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

from eclad_rapids._files import StrPath, replacing
from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, RunError, first_line

AUTO, NONE = "auto", "none"
VARIABLE = "ECLAD_REFERENCES"
HOW_TO_GET = (
    "Run `eclad download --out FOLDER` where there is internet, and give that folder with "
    "--references."
)
_WEIGHTS = ("config.json", "model.safetensors")


class _Model(NamedTuple):
    repository: str
    revision: str  # fixed, so that a verdict does not change with the hub
    files: tuple[str, ...]

    def folder_in(self, folder: Path) -> Path:
        return folder / self.repository.rpartition("/")[2]

    def is_in(self, folder: Path) -> bool:
        return all((folder / name).is_file() for name in self.files)


_MODELS = (
    _Model("facebook/dinov2-small", "ed25f3a31f01632728cabb09d1542f84ab7b0056", _WEIGHTS),
    _Model(
        "google/siglip-base-patch16-224",
        "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
        (*_WEIGHTS, "tokenizer.json"),
    ),
)


class ReferenceFiles(NamedTuple):
    """Holds the folders of the two networks."""

    patches: Path  # DINOv2, whose patch tokens tell things apart
    words: Path  # SigLIP, which relates images to text

    @property
    def fingerprint(self) -> list[str]:
        """Tell these networks from others by the end of their weights, which is quick to read."""
        found = []
        for folder in self:
            with (path := folder / _WEIGHTS[1]).open("rb") as file:
                file.seek(max(0, path.stat().st_size - 2**20))
                found.append(sha256(file.read()).hexdigest()[:16])
        return found


def chosen(references: StrPath) -> str:
    """Return "auto", "none" or a folder. The environment can say what "auto" stands for."""
    return os.environ.get(VARIABLE) or AUTO if references == AUTO else str(references)


def find_references(references: StrPath) -> ReferenceFiles | None:
    """Return the files that `--references` means. Raise RunError if a download fails."""
    if (choice := chosen(references)) == NONE:
        return None
    if choice == AUTO:
        return ReferenceFiles(*map(_from_hub, _MODELS))
    folder = Path(choice).expanduser().absolute()
    if missing := [each for each in _MODELS if not each.is_in(each.folder_in(folder))]:
        raise InputError(
            f"--references takes auto, none or a folder with the reference networks, and {choice} "
            f"lacks {missing[0].folder_in(Path())}. {HOW_TO_GET}"
        )
    return ReferenceFiles(*(each.folder_in(folder) for each in _MODELS))


def state_of_references() -> str:
    """Say what a check would use by default, without downloading anything."""
    from huggingface_hub import try_to_load_from_cache

    if (choice := chosen(AUTO)) != AUTO:
        return f"{choice}, as {VARIABLE} says"
    cached = (
        try_to_load_from_cache(model.repository, name, revision=model.revision)
        for model in _MODELS
        for name in model.files
    )
    is_whole = all(isinstance(path, str) for path in cached)
    return "downloaded" if is_whole else "not downloaded yet; `eclad download` does that"


def _from_hub(model: _Model) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    paths = []
    for name in model.files:
        path = try_to_load_from_cache(model.repository, name, revision=model.revision)
        if not isinstance(path, str):
            log.info("Downloading %s of %s, which is needed only once", name, model.repository)
            try:
                path = hf_hub_download(model.repository, name, revision=model.revision)
            except Exception as error:  # The hub's client has many error types of its own.
                raise RunError(
                    f"Cannot download {model.repository} from huggingface.co: {first_line(error)}."
                ) from error
        paths.append(Path(path))
    return paths[0].parent


def download_references(out: Path | None) -> ReferenceFiles:
    """Fill the hub's cache, and copy the files to `out` if that is given."""
    cached = ReferenceFiles(*map(_from_hub, _MODELS))
    if out is None:
        return cached
    for model, source in zip(_MODELS, cached, strict=True):
        for name in model.files:
            with replacing(model.folder_in(out) / name) as partial:
                shutil.copyfile(source / name, partial)
    return ReferenceFiles(*(each.folder_in(out) for each in _MODELS))
