"""What several commands print alike, and the check of where their reports will go."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len, set_cell_size

from eclad_rapids._remote import local_file
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome

if TYPE_CHECKING:
    import pandas as pd

    from eclad_rapids.api.results.run import Run
    from eclad_rapids.api.results.scores import ScoreResult
    from eclad_rapids.runs.review import Review


def table(rows: Iterable[Sequence[object]]) -> str:
    """Lay rows out as text, in left-aligned columns. Some characters take up two cells."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(set_cell_size, row, widths)).rstrip() for row in cells)


def labelled_lines(values: Mapping[str, object]) -> str:
    """Give each value that is not empty a line, which starts with its label."""
    width = max(map(len, values)) + len(": ")
    return "\n".join(f"{name + ':':<{width}}{printable(str(v))}" for name, v in values.items() if v)


def concept_cell(review: "Review", concept: int) -> str:
    """Return a concept's number, with its name if it has one, for a column of concepts."""
    return review.label(concept).removeprefix("concept ")


def rounded_table(frame: "pd.DataFrame") -> str:
    """Lay a table out as text, with its floats to two decimals."""
    shown = frame.map(lambda cell: f"{cell:z.2f}" if isinstance(cell, float) else cell)
    for title in frame.columns.intersection(["name", "merged_into"]):  # from a review
        shown[title] = frame[title].astype("string").fillna("")
    return table([shown.columns, *shown.itertuples(index=False)])


def stored_outcome(
    result: "Run | ScoreResult", report: Path | None, document: dict[str, Any], text: str
) -> Outcome:
    """Add the paths of the store and the report to an outcome, and the attributes to its JSON."""
    paths = {"store": str(result.path), "report": str(report.absolute()) if report else None}
    lines = labelled_lines({name.title(): path for name, path in paths.items()})
    return Outcome(paths | document | result.attributes, f"{text}\n\n{lines}")


def check_report_path(store: Path) -> None:
    """Refuse, before any work, a report that would replace a file of the user's."""
    from eclad_rapids.report.pages import check_page_path, default_report_path
    from eclad_rapids.store.uploads import store_at

    check_page_path(local_file(default_report_path(store_at(store).absolute())))


def check_new_report_path(arguments: dict[str, Any], suffix: str = "") -> None:
    """Check the report's path for a store that a command is about to write."""
    from eclad_rapids.pipeline.output import store_path

    check_report_path(store_path(arguments["out"], arguments["data"], suffix))
