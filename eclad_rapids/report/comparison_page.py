"""The page of a comparison."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from eclad_rapids._formatting import capitalised, listed, percent, quantity, records
from eclad_rapids.checks.finding import NONE_FOUND
from eclad_rapids.comparison.causes import LETTERS
from eclad_rapids.comparison.concepts import GAINED, LOST
from eclad_rapids.errors import InputError
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.report import pictures
from eclad_rapids.report.case_pictures import CasePictures, outlined_tiles
from eclad_rapids.report.cause_cards import Card, cause_cards
from eclad_rapids.report.class_titles import ClassTitles
from eclad_rapids.report.commands import Commands
from eclad_rapids.report.pages import check_page_path, render, write_page
from eclad_rapids.report.stored_pairs import StoredPairs
from eclad_rapids.runs.stored_run import StoredRun

if TYPE_CHECKING:
    from eclad_rapids import Comparison

PAGE, DOCUMENT = "comparison.html", "comparison.json"
_MAX_ROWS, _MAX_PICTURED, _TILES, _MAX_CARDS = 100, 12, 6, 12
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
    path = result.folder / PAGE
    runs = [audit._run for audit in result._audits] or result._runs
    commands = {letter: Commands(path, run) for letter, run in zip(LETTERS, runs, strict=False)}
    has_images = len(result.images) or len(result.wrong_in_both)
    readers = [CasePictures(run, None) for run in result._runs] if has_images else []
    page = render(
        "comparison.html",
        result=result,
        first=first,
        second=second,
        titles=ClassTitles.of(first),
        limits=result._audits[0]._policy.limits if result._audits else Limits(),
        reports=commands,
        commands=next((x for x in commands.values() if not x.run.is_audited), commands["b"]),
        safety=list(result._safety()),
        is_clear=any(
            letter == result.safer and audit.outcome == NONE_FOUND
            for letter, audit in zip(LETTERS, result._audits, strict=False)
        ),
        cards=list(islice(_cards(result), _MAX_CARDS)),
        causes=result._cause_rows(),
        measure=result._measure.capitalize(),
        pictured=[_pictured(row, result) for row in changed[:_MAX_PICTURED]],
        concepts=concepts[:_MAX_ROWS],
        findings=records(result.findings),
        errors=records(result.errors),
        shown=quantity if first.plan.task.targets else percent,
        accuracy=[*overall, *by_class[:_MAX_ROWS]],
        images=list(_pictured_images(readers, result.images)),
        both_wrong=list(_pictured_images(readers, result.wrong_in_both)),
    )
    write_page(path, page, first.image_root)


def _cards(result: Comparison) -> Iterator[tuple[Card, str]]:
    """Yield each cause's card from the first run that has it, and say which runs do."""
    by_run = {
        letter: cause_cards(x._run, x._verdict, StoredPairs(x._run))
        for letter, x in zip(LETTERS, result._audits, strict=False)
    }
    causes = zip(result._cause_names(), records(result.causes), strict=True)
    for number, (name, row) in enumerate(causes):
        letters = [letter for letter in by_run if row[f"id_{letter}"] is not None]
        card = next(each for each in by_run[letters[0]] if each.id == row[f"id_{letters[0]}"])
        where = f"In runs {listed(letters)}" if letters[1:] else f"Only in run {letters[0]}"
        yield replace(card, title=capitalised(name), anchor=f"cause-{number}"), where


def _pictured(row: dict[str, Any], result: Comparison) -> dict[str, Any]:
    """Outline a changed concept in its examples."""
    run, concept = result._stronger(row)
    word = row["status"] if row["status"] in (LOST, GAINED) else row["change"]
    title = f"{word.capitalize()}: {run.concept_name(concept)}, in {run.path.name}"
    return {"title": title, "tiles": outlined_tiles(run, concept, _TILES, pictures.pointed_at)}


def _pictured_images(readers: list[CasePictures], images: pd.DataFrame) -> Iterator[dict[str, Any]]:
    """Yield the first of some shared images, with a picture if either run has one."""
    for row in records(images[:_MAX_IMAGES]):
        found = readers[1].picture(row["image_b"]) or readers[0].picture(row["image_a"])
        if found is not None:
            found.picture.thumbnail((_IMAGE_SIDE, _IMAGE_SIDE))
        said = [(f"Run {x}", row[f"predicted_{x}"] or "nothing", row[f"correct_{x}"]) for x in "ab"]
        source = found and pictures.jpeg_uri(found.picture)
        yield {"src": source, "caption": row["name"], "answers": said}
