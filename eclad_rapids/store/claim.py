"""Claiming the store at `--out`: start, resume, replace or refuse, with one writer at a time."""

import itertools
import re
import shlex
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from eclad_rapids._files import flush_folder, is_disk_full, make_folder
from eclad_rapids._progress import log
from eclad_rapids.backend.device import OUT_OF_MEMORY
from eclad_rapids.errors import InputError, RunError, StoreError, some_of
from eclad_rapids.store.group import (
    FORMAT_VERSION,
    JOURNAL_FOLDER,
    REPLACED_AUDIT,
    REVIEW,
    Store,
    has_store_files,
    identity_of,
    read_attributes,
)
from eclad_rapids.store.locks import hidden_sibling, locked
from eclad_rapids.store.review_entries import IMAGE, read_entries
from eclad_rapids.store.uploads import chunks_at_origin, fetch_chunks, upload

_OWN_FILE = re.compile(
    rf"{JOURNAL_FOLDER}/.*\.npz|.*/c(/\d+)+"
    r"|(.*/)?(zarr\.json|\.DS_Store|Thumbs\.db|desktop\.ini|[^/]*\.partial)"
)
_AUDIT_OPTIONS = (
    *("request", "policy", "group", "masks", "margin", "mask_options"),
    *("fail_above", "outside_limit", "describe", "vocabulary", "suspects"),
)


@contextmanager
def sole_writer(out: Path) -> Iterator[None]:
    """Lock a store, and turn a full disk or a lack of memory into a message.

    The local copy of a store at a URL is uploaded afterwards.
    """
    make_folder(out.parent)
    with locked(out):
        try:
            yield
            upload(out)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise RunError(
                f"The disk is full while writing {out} ({error.strerror}). Free some space and run "
                "the same command again to resume."
            ) from error
        except OUT_OF_MEMORY as error:
            raise RunError(
                f"Out of memory while working on {out}. Free the device or lower --cache-size, and "
                "run the same command again to resume."
            ) from error


@contextmanager
def claim(
    out: Path,
    attributes: Mapping[str, Any],
    changes: Callable[[Store], list[str]],
    *,
    overwrite: bool,
) -> Iterator[Store]:
    """Yield the store to work on: new, unfinished, or finished with the same inputs.

    `changes` names what differs between a store's inputs and the present ones. A run that replaces
    another is built beside it, so the old one is lost only once the new one is whole.
    """
    out = out.resolve()
    replacement, discarded = hidden_sibling(out, "replacement"), hidden_sibling(out, "discarded")

    def differences(store: Store) -> list[str]:
        if (version := store.attributes["format_version"]) > FORMAT_VERSION:
            return [f"it has format version {version}"]
        if store.kind != attributes["kind"]:
            return [f"it holds {store.kind}"]
        with store.parsing_attributes():
            return changes(store)

    def can_resume(path: Path, *, even_if_complete: bool) -> bool:
        try:
            store = Store(path, writable=True)
            if store.complete and even_if_complete:
                store.verify(checksums=False)
            return (even_if_complete or not store.complete) and not differences(store)
        except StoreError:
            return False

    _holds_run(out)  # Refuse anything but a store before a lock file is made beside it.
    with sole_writer(out):
        if discarded.exists():  # The last process died while swapping in the replacement.
            if not out.exists() and replacement.exists():
                replacement.rename(out)
            _discard(discarded, out)
        target = out
        if _holds_run(out) and overwrite and not can_resume(out, even_if_complete=False):
            _refuse_foreign_files(out)
            target = replacement
            if replacement.exists() and not can_resume(replacement, even_if_complete=True):
                shutil.rmtree(replacement)
        if not _holds_run(target):
            store = Store.create(target, attributes)
        else:
            store = Store(target, writable=True)
            if not overwrite and (found := differences(store)):
                raise InputError(
                    f"{out} holds a run with other inputs: {'; '.join(found)}. "
                    "Choose another --out, or add --overwrite to replace it."
                )
            if not store.complete:
                log.info("Resuming the unfinished run in %s", out)
        with _keeping_finished_work(store):
            yield store
        if target != out:
            if (read_attributes(out) or {}).get(REVIEW):  # It will be kept, and must be whole.
                fetch_chunks(out, sorted(chunks_at_origin(out)))
            _keep_review(out, Store(target, writable=True))
            _keep_audit_options(out, Store(target, writable=True))
            out.rename(discarded)
            target.rename(out)
            flush_folder(out.parent)
            _discard(discarded, out)


@contextmanager
def _keeping_finished_work(store: Store) -> Iterator[None]:
    """On an InputError, delete a store that holds no work, or else say that its work is kept."""
    try:
        yield
    except InputError as error:
        if store.complete or isinstance(error, StoreError):
            raise
        if any((store.path / JOURNAL_FOLDER).glob("*/*.npz")):
            error.args = (
                f"{error} The finished blocks are kept. If you change what they were made from, "
                "add --overwrite.",
            )
        elif not _foreign_files(store.path):
            shutil.rmtree(store.path, ignore_errors=True)
        raise


def _keep_review(out: Path, replacement: Store) -> None:
    """Give a new run what holds for it of the old one's review.

    That is all of it if their results are the same, and else only the notes on unchanged images.
    """
    old = read_attributes(out) or {}
    if not (history := old.get(REVIEW)):
        return
    if identity_of(old) == replacement.identity:
        replacement.update(**{REVIEW: history})
    elif replacement.kind == old["kind"] and (
        notes := [each for each in read_entries(history) if each.about == IMAGE]
    ):
        with suppress(StoreError):  # A damaged store cannot say what its images were.
            before, now = _digests_by_name(Store(out)), _digests_by_name(replacement)
            kept = (each for each in notes if before[each.subject] == now.get(each.subject))
            replacement.update(**{REVIEW: [each.as_json() for each in kept]})


def _keep_audit_options(out: Path, replacement: Store) -> None:
    """Record how the old run was audited, so that the new one's audit is no weaker by accident."""
    old = read_attributes(out) or {}
    if audit := old.get("audit"):
        kept = {name: audit[name] for name in _AUDIT_OPTIONS if name in audit}
        replacement.update(**{REPLACED_AUDIT: kept | {"root": old["data"]["root"]}})
    elif REPLACED_AUDIT in old:
        replacement.update(**{REPLACED_AUDIT: old[REPLACED_AUDIT]})


def _digests_by_name(store: Store) -> dict[Any, int]:
    names, digests = (store.read(name).tolist() for name in ("image_name", "image_digest"))
    return dict(zip(names, digests, strict=True))


def _discard(discarded: Path, out: Path) -> None:
    """Delete a replaced run, unless it has a review, which means nothing without its concepts."""
    old, new = read_attributes(discarded) or {}, read_attributes(out) or {}
    if not old.get(REVIEW) or old[REVIEW] == new.get(REVIEW):
        shutil.rmtree(discarded)
        return
    names = (f"{out.name.removesuffix('.zarr')}-reviewed-{n}.zarr" for n in itertools.count(1))
    kept = next(x for x in map(out.with_name, names) if not (x.exists() or chunks_at_origin(x)))
    discarded.rename(kept)
    upload(kept, is_new=True)
    log.warning(
        "The old run has a review, so it is kept as %s. To bring its names and judgements over, "
        "run: %s",
        kept,
        shlex.join(["eclad", "compare", str(kept), str(out), "--carry-review"]),
    )


def _holds_run(path: Path) -> bool:
    """Say whether there is a store, even a damaged one. Anything else there is refused."""
    if read_attributes(path) is not None or has_store_files(path):
        return True
    # A process killed during its very first write leaves only that write's temporary file.
    is_empty = path.is_dir() and all(entry.match("zarr*.partial") for entry in path.iterdir())
    if path.exists() and not is_empty:
        raise InputError(
            f"{path} exists and is not a run, so it will not be touched, even with --overwrite. "
            "Choose another --out."
        )
    return False


def _foreign_files(store: Path) -> list[str]:
    """List the files in a store that neither this package nor a file manager wrote."""
    files = (file.relative_to(store).as_posix() for file in store.rglob("*") if file.is_file())
    return sorted(name for name in files if not _OWN_FILE.fullmatch(name))


def _refuse_foreign_files(store: Path) -> None:
    if foreign := _foreign_files(store):
        raise InputError(
            f"{store} also holds {some_of(foreign)}, which replacing it would delete. "
            "Move that out of the store, or choose another --out."
        )


def seal(store: Store, **attributes: Any) -> None:
    """Mark the run as complete, and only then delete the journal that resuming needed."""
    if not store.complete:
        for leftover in store.path.rglob("*.partial"):
            leftover.unlink()
        store.update(**attributes, arrays=store.array_names())
        store.update(checksum=store.checksum(), complete=True)
    shutil.rmtree(store.path / JOURNAL_FOLDER, ignore_errors=True)
