"""Files in object storage, or wherever else fsspec reaches: their paths, and their local copies.

What is written for a URL is first written to its *local copy*, which lies in the user's cache.
"""

import io
import os
import re
import time
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path, PosixPath
from typing import Any, Self, TypeVar
from uuid import uuid4

from eclad_rapids._progress import log
from eclad_rapids.errors import EcladError, InputError, RunError, first_line, missing_extra

Result = TypeVar("Result")

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+]+)::?/*(.*)", re.DOTALL)
_STARTS_AS_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:(:.*:)?/")  # `Path` leaves one slash of two.
_SECRET = re.compile(r"^[^/]*(:.*)?@|\?.*=|:/")  # a user, a signed query, or another URL inside
_WAITS = (0.5, 2.0)  # seconds before each new attempt, besides the client's own
_CREDENTIALS = "Check the credentials in the environment, such as AWS_PROFILE."


class RemotePath(PosixPath):
    """A URL that can be listed and read as a path can."""

    def __str__(self) -> str:
        return super().__str__().replace(":/", "://", 1)

    def _call(self, action: Callable[[Any, str], Result]) -> Result:
        """Return `action(file system, path)`, and try again if the connection fails.

        A lasting failure is no OSError, since it must not pass for an unreadable image.
        """
        system, waits = _file_system(self.parts[0][:-1]), iter(_WAITS)
        while True:
            try:
                return action(system, str(self))
            except (FileNotFoundError, IsADirectoryError) as error:
                raise FileNotFoundError(2, "No such file", str(self)) from error
            except (EcladError, MemoryError):
                raise
            except Exception as error:  # Each client has error types of its own.
                if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
                    raise RunError(f"No access to {self}. {_CREDENTIALS}") from None
                if (wait := next(waits, None)) is None:
                    cause = re.sub(r"\w+://\S+", "the server", first_line(error))
                    raise RunError(
                        f"Cannot reach {self}: {cause}. Check the connection, and run the same "
                        "command again to go on."
                    ) from None
                log.info("The connection for %s failed, and is tried again", self)
                time.sleep(wait)

    def facts(self) -> dict[str, Any]:
        """Return what the storage says of a file or folder, which is empty if there is none."""
        try:
            return self._call(lambda system, path: system.info(path))
        except FileNotFoundError:
            return {}

    def forget_listings(self) -> None:
        self._call(lambda system, _: system.invalidate_cache())

    def exists(self, **_: Any) -> bool:
        return bool(self.facts())

    def is_dir(self, **_: Any) -> bool:
        return self.facts().get("type") == "directory"

    def is_file(self, **_: Any) -> bool:
        return self.facts().get("type") == "file"

    def absolute(self) -> Self:
        return self

    def resolve(self, strict: bool = False) -> Self:
        return type(self)(os.path.normpath(self))

    def _entries(self) -> dict[str, bool]:
        """Return the name of each thing in a folder, and whether that is a folder."""

        def listed(system: Any, path: str) -> dict[str, bool]:
            own = system._strip_protocol(path).rstrip("/")
            found = {each["name"].rstrip("/"): each["type"] for each in system.ls(path, True)}
            return {k.rpartition("/")[2]: v == "directory" for k, v in found.items() if k != own}

        return self._call(listed)

    def iterdir(self) -> Any:
        return (self / name for name in self._entries())

    def files(self, skip: Callable[[str], bool] = lambda _: False) -> Iterator[str]:
        """Yield the relative paths of all files below, without any name that `skip` flags."""
        for name, is_folder in self._entries().items():
            if not skip(name):
                yield from (
                    (f"{name}/{x}" for x in (self / name).files(skip)) if is_folder else [name]
                )

    def read_bytes(self) -> bytes:
        return self._call(lambda system, path: system.cat_file(path))

    def read_range(self, start: int, size: int) -> bytes:
        return self._call(lambda system, path: system.cat_file(path, start=start, end=start + size))

    def open(
        self, mode: str = "r", buffering: int = -1, encoding: Any = None, *_: Any, **__: Any
    ) -> Any:
        """Open the file for reading. It is fetched whole, and so must be small."""
        assert mode in ("r", "rb")
        file = io.BytesIO(self.read_bytes())
        return file if mode == "rb" else io.TextIOWrapper(file, encoding)

    def streamed(self, reader: Callable[[Any], Result], **options: Any) -> Result:
        """Return what `reader` makes of the open file, which is fetched as it is read."""

        def read(system: Any, path: str) -> Result:
            with system.open(path, "rb", **options) as file:
                return reader(file)

        return self._call(read)

    def download(self, target: Path) -> None:
        """Copy the file to a local one, which appears only once it is whole."""
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{uuid4().hex}.partial")
        try:
            self._call(lambda system, path: system.get_file(path, str(partial)))
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def upload(self, source: Path) -> None:
        def put(system: Any, path: str) -> None:
            if "file" in system.protocol:  # Object storage has no folders to make.
                system.makedirs(system._parent(path), exist_ok=True)
            system.put_file(str(source), path)

        self._call(put)

    def unlink(self, missing_ok: bool = True) -> None:
        self._call(lambda system, path: system.rm_file(path))


def _file_system(scheme: str) -> Any:
    import fsspec

    try:
        return fsspec.filesystem(scheme)
    except ImportError as error:
        if scheme.startswith("s3"):
            raise missing_extra("s3", "A URL in S3") from error
        raise InputError(f"Cannot use {scheme}:// yet: {first_line(error)}.") from error
    except (ValueError, TypeError) as error:
        raise InputError(f"Cannot use {scheme}://. Give a path, or a URL as in s3://.") from error


def as_path(value: str | PathLike[str]) -> Path:
    """Return a `RemotePath` for a URL, and else a plain path. A URL with a secret is refused."""
    text = os.fspath(value)
    if not (_STARTS_AS_URL.match(text) and (url := _URL.fullmatch(text))):
        return Path(text)
    scheme, rest = url[1].lower(), url[2]
    if scheme == "file":
        return Path("/", rest)
    if _SECRET.search(rest):
        raise InputError(
            f"The {scheme}:// URL may hold a credential, and stores and logs would keep it. Give "
            "the plain URL, and put credentials into the environment, as AWS_PROFILE does."
        )
    return RemotePath(f"{scheme}:/{rest}")


def _cache() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base, "eclad-rapids", "remote").resolve()


def local_copy(url: RemotePath) -> Path:
    """Return where the copy of a URL belongs, whether or not it is there."""
    scheme, *parts = url.parts
    if ".." in parts:
        raise InputError(f"{url} has .. in its path. Write the URL out without it.")
    _cache().mkdir(0o700, parents=True, exist_ok=True)  # The bucket may be private.
    return _cache().joinpath(scheme[:-1], *parts)


def origin_of(path: Path) -> RemotePath | None:
    """Return the URL of which a path is the local copy, if it is one."""
    if "eclad-rapids" not in path.parts or not path.is_relative_to(_cache()):
        return None
    scheme, _, rest = path.relative_to(_cache()).as_posix().partition("/")
    return RemotePath(f"{scheme}:/{rest}")


def with_urls(text: str) -> str:
    """Put each local copy's URL in the place of its path, since that is what the user gave."""
    return re.sub(rf"{re.escape(str(_cache()))}/([a-z0-9+]+)/", r"\1://", text)


def local_file(value: str | PathLike[str]) -> Path:
    """Return a path as it is, and for a URL or its local copy that copy, brought up to date.

    If there is no such file, there is no copy either.
    """
    path = as_path(value)
    if (url := path if isinstance(path, RemotePath) else origin_of(path)) is None:
        return path
    url.forget_listings()
    copy = local_copy(url)
    if url.is_file():
        url.download(copy)
    elif copy.is_file():
        copy.unlink()
    return copy
