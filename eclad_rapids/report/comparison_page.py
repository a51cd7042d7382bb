"""The page of a comparison."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eclad_rapids._formatting import percent, quantity, records
from eclad_rapids.comparison.concepts import GAINED, LOST
from eclad_rapids.errors import InputError
from eclad_rapids.report import pictures
from eclad_rapids.report.case_pictures import CasePictures, outlined_tiles
from eclad_rapids.report.pages import check_page_path, render, write_page
from eclad_rapids.runs.stored_run import StoredRun

if TYPE_CHECKING:
    from eclad_rapids import Comparison

PAGE, DOCUMENT = "comparison.html", "comparison.json"
_MAX_ROWS, _MAX_PICTURED, _TILES = 100, 12, 6
_MAX_IMAGES, _IMAGE_SIDE = 48, 320


def check_folder(folder: Path, runs: Iterable[StoredRun]) -> None:
    """Refuse a folder in which a comparison would replace anything but an earlier one."""
    if any(folder.resolve().is_relative_to(run.path.resolve()) for run in runs):
        raise InputError(f"{folder} lies inside a store. Choose another --out.")
    check_page_path(folder / PAGE)
    if (folder / DOCUMENT).exists() and not (folder / PAGE).exists():
        raise InputError(f"{folder / DOCUMENT} exists without its page. Choose another --out.")


def write_comparison_page(result: Comparison) -> None:
    first, second = result._runs
    concepts = records(result.concepts)
    changed = [row for row in concepts if row["change"]]
    overall, by_class = records(result.accuracy[:1]), records(result.accuracy[1:])
    by_class.sort(key=lambda row: -abs(row["accuracy_b"] - row["accuracy_a"]))
    page = render(
        "comparison.html",
        result=result,
        first=first,
        second=second,
        causes=result._cause_rows(),
        measure=result._measure.capitalize(),
        pictured=[_pictured(row, result) for row in changed[:_MAX_PICTURED]],
        concepts=concepts[:_MAX_ROWS],
        findings=records(result.findings),
        errors=records(result.errors),
        shown=quantity if first.plan.task.targets else percent,
        accuracy=[*overall, *by_class[:_MAX_ROWS]],
        images=list(_changed_images(result)),
    )
    write_page(result.folder / PAGE, page, first.image_root)


def _pictured(row: dict[str, Any], result: Comparison) -> dict[str, Any]:
    """Outline a changed concept in its examples."""
    run, concept = result._stronger(row)
    word = row["status"] if row["status"] in (LOST, GAINED) else row["change"]
    title = f"{word.capitalize()}: {run.review.label(concept)} of {run.path.name}"
    return {"title": title, "tiles": outlined_tiles(run, concept, _TILES)}


def _changed_images(result: Comparison) -> Iterator[dict[str, Any]]:
    """Yield the first images whose answer has changed, with a picture if either run has one."""
    if result.images.empty:
        return
    readers = [CasePictures(run, None) for run in result._runs]
    for row in records(result.images[:_MAX_IMAGES]):
        found = readers[1].picture(row["image_b"]) or readers[0].picture(row["image_a"])
        if found is not None:
            found.picture.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
        yield row | {"src": found and pictures.jpeg_uri(found.picture)}
