"""The files that `eclad explain` writes, and how it resumes."""

from __future__ import annotations

import functools
import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from PIL import Image

from eclad_rapids._checksums import checksum
from eclad_rapids._files import make_folder, refuse_url, replacing, to_csv
from eclad_rapids._progress import log
from eclad_rapids._version import __version__
from eclad_rapids.errors import InputError, some_of
from eclad_rapids.execution.journal import Journal
from eclad_rapids.report import pictures
from eclad_rapids.report.charts import font_style, legible
from eclad_rapids.runs import wording
from eclad_rapids.runs.mask_export import file_stems
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources.decoding import digest
from eclad_rapids.sources.source import Source

if TYPE_CHECKING:
    from eclad_rapids import Explanation

_TABLE, _LEGEND, _JOURNAL = "importance.csv", "legend.png", ".unfinished-explain"
_MAX_LEGEND_ROWS = 50


class _Progress:
    """A journal with a record for each finished image.

    `key` stands for everything other than the image that decides its results.
    """

    def __init__(self, out: Path, key: str) -> None:
        self._out = out
        self._key = key
        self._journal = Journal(out / _JOURNAL)

    def begun(self) -> set[str]:
        """Return the images that an earlier attempt set out to explain.

        Their result files are that attempt's, and not the user's, so they may be replaced.
        """
        saved = self._journal.get(self._record_name("begun"))
        return set() if saved is None else set(saved["names"].tolist())

    def begin(self, names: Sequence[str]) -> None:
        """Add `names` to the images that `begun` returns."""
        all_names = set(names) | self.begun()
        self._journal.save(self._record_name("begun"), {"names": np.array(list(all_names))})

    def is_done(self, name: str, digest: Callable[[], int]) -> bool:
        """Say whether an image has a record, and neither it nor its results have changed since."""
        if (saved := self._journal.get(self._image_record(name))) is None:
            return False
        files = [self._out / file for file in saved["files"].tolist()]
        is_whole = (
            all(map(Path.is_file, files)) and _checksums(files) == saved["checksums"].tolist()
        )
        return is_whole and str(saved["digest"]) == str(digest())

    def save(self, name: str, digest: int, files: Sequence[Path], result: dict[str, Any]) -> None:
        """Record an image's result, with its digest and the checksums of the files written."""
        record = {
            "files": np.array([str(file.relative_to(self._out)) for file in files]),
            "checksums": _checksums(files),
            "digest": str(digest),
            "result": json.dumps(result),
        }
        self._journal.save(self._image_record(name), record)

    def result(self, name: str) -> dict[str, Any]:
        return json.loads(str(self._journal.load(self._image_record(name))["result"]))

    def finish(self) -> None:
        """Delete the journal."""
        shutil.rmtree(self._journal.folder)

    def _image_record(self, name: str) -> str:
        # Another version redoes the images, but may still replace the files that were begun.
        return self._record_name(f"image {name} {__version__}")

    def _record_name(self, title: str) -> str:
        return hashlib.sha256(json.dumps([self._key, title]).encode()).hexdigest()[:32]


def _checksums(files: Sequence[Path]) -> list[int]:
    found = []
    for path in files:
        with path.open("rb") as file:
            found.append(checksum(file))
    return found


def _targets(out: Path, stem: str) -> dict[str, Path]:
    """Return the paths of one image's label map, overlay and folder of masks."""
    pictures = {kind: out / kind / f"{stem}.png" for kind in ("labels", "overlays")}
    return pictures | {"masks": out / "masks" / stem}


def _check_folder(
    out: Path, images: Source, stems: dict[str, str], begun: set[str], *, overwrite: bool
) -> None:
    """Refuse, before any work, to write one result over another or over a file of the user's."""
    refuse_url(out)
    targets = [
        (name, path) for name in images.names for path in _targets(out, stems[name]).values()
    ]
    if clashes := [path for path, count in Counter(p for _, p in targets).items() if count > 1]:
        raise InputError(
            f"Several images would be written to {some_of(clashes, 2)}. Give each image once."
        )
    sources = {Path(images.address(i)).resolve() for i in range(len(images))}
    if any(path.exists() and path.resolve() in sources for _, path in targets):
        raise InputError(f"{out} holds the images to explain. Choose an --out outside them.")
    summaries = [] if begun else [out / _TABLE, out / _LEGEND]
    others = [path for name, path in targets if name not in begun]
    if not overwrite and (existing := [path for path in summaries + others if path.exists()]):
        raise InputError(
            f"{some_of(existing, 2)} would be replaced. Choose another --out, or add --overwrite."
        )


def write_explanations(
    run: StoredRun,
    explain: Callable[[Source], Iterable[Explanation]],
    images: Source,
    out: Path,
    *,
    novel_beyond: float,
    overwrite: bool,
) -> list[dict[str, Any]]:
    """Write each result as it comes, and return an index of the files.

    A call resumes an interrupted one that had the same run, review and `novel_beyond`.
    """
    identity = f"{run.store.identity} {novel_beyond}"
    if run.review:
        labels = [run.review.label(concept) for concept in sorted(run.review.concepts)]
        identity += f" {digest(repr(labels).encode())}"
    progress = _Progress(out, identity)
    begun, images = progress.begun(), images.prepared_by(run.plan.preprocessing, None)
    if begun:  # An `out` inside the images' folder has the earlier attempt's pictures.
        is_own = (
            name in begun or not Path(images.address(i)).resolve().is_relative_to(out.resolve())
            for i, name in enumerate(images.names)
        )
        images = images.subset(list(compress(range(len(images)), is_own)))
    stems = file_stems(images.names)
    _check_folder(out, images, stems, begun, overwrite=overwrite)
    undone = [
        i
        for i, name in enumerate(images.names)
        if not progress.is_done(stems[name], functools.partial(images.digest, i))
    ]
    if len(todo := images.subset(undone)) < len(images):
        log.info("Going on after the %d images that are done", len(images) - len(todo))
    colours = pictures.concept_colours(run.summary.ranking)
    explanations = explain(todo) if todo else ()  # With nothing to do, no model is loaded.
    for position, explanation in enumerate(explanations):
        if position == 0:  # Only now are the model and the options known to be good.
            progress.begin(list(stems))
        name, pixels = todo.names[position], todo.whole(position)
        assert pixels is not None
        written = _write_pictures(run, explanation, pixels, colours, _targets(out, stems[name]))
        header, _, rows = to_csv(_rows(explanation)).partition("\n")
        result = {"predicted": explanation.predicted, "novel_area": explanation.novel_area}
        result |= {"header": header, "rows": rows}
        progress.save(stems[name], todo.digest(position), written, result)

    index: list[dict[str, Any]] = []
    with replacing(out / _TABLE) as partial, partial.open("w", encoding="utf-8") as table:
        for name, stem in stems.items():
            saved = progress.result(stem)
            header, rows = saved.pop("header"), saved.pop("rows")
            if not index:
                table.write(f"{header}\n")
            table.write(rows)
            paths = {kind: str(path) for kind, path in _targets(out, stem).items()}
            if not run.traits.overlapping:
                del paths["masks"]
            index.append({"image": name} | saved | paths)
    _write_legend(run, colours, out / _LEGEND)
    progress.finish()
    return index


def _write_pictures(
    run: StoredRun,
    explanation: Explanation,
    pixels: np.ndarray,
    colours: np.ndarray,
    targets: dict[str, Path],
) -> list[Path]:
    """Write one image's label map, overlay and any masks, and return their paths."""
    label_map = Image.fromarray(explanation.labels)
    if label_map.mode == "L":
        # A palette makes the map visible, and its values stay the concepts' numbers.
        label_map.putpalette(colours.tobytes().ljust(3 * 256, b"\0"))
    overlay = pictures.overlay(pixels, explanation.labels, colours)
    overlay = pictures.hatched(overlay, explanation.novel)
    by_path = {targets["labels"]: label_map, targets["overlays"]: Image.fromarray(overlay)}
    if run.traits.overlapping:  # A label map cannot show concepts that overlap.
        for concept, mask in enumerate(explanation.masks):
            if concept not in run.review.merges:
                by_path[targets["masks"] / f"{concept}.png"] = Image.fromarray(mask)
    for path, picture in by_path.items():
        make_folder(path.parent)
        picture.save(path, compress_level=1)
    return list(by_path)


def _rows(explanation: Explanation) -> pd.DataFrame:
    """Return one image's rows of importance.csv."""
    rows = explanation.area[explanation.area > 0].reset_index()
    if explanation.importance is not None:
        rows = rows.merge(explanation.importance.stack().rename("local_importance").reset_index())
    if rows.empty:  # No pixel has a concept. It still gets a row.
        rows = rows.reindex([0])
    rows["novel_area"] = explanation.novel_area
    if explanation._review:
        rows["concept_name"] = rows["concept"].map(explanation.names)
    rows.insert(0, "predicted", explanation.predicted)
    rows.insert(0, "image", explanation.name)
    return rows


def _write_legend(run: StoredRun, colours: np.ndarray, path: Path) -> None:
    summary = run.merged.summary
    shown = summary.report_order[:_MAX_LEGEND_ROWS]
    figure = Figure(figsize=(0.1, 0.1))
    handles = [Patch(color=colours[concept] / 255) for concept in shown]
    titles = [
        f"{run.review.title(concept)} ({summary.importance[concept]:+.2f}): "
        + wording.headline(summary, concept)
        for concept in shown
    ]
    if run.traits.marks_novelty:
        handles.append(Patch(facecolor="white", edgecolor="magenta", hatch="////"))
        titles.append("Novel: unlike anything in the run's images")
    if not titles:
        handles, titles = [Patch(color="white")], ["The run has no concepts."]
    with matplotlib.rc_context(font_style(titles)), replacing(path) as partial:
        figure.legend(handles, list(map(legible, titles)), frameon=False)
        figure.savefig(partial, format="png", dpi=120, bbox_inches="tight")
