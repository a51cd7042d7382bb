"""Results as text and as JSON."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eclad_rapids.cli.running import Outcome

if TYPE_CHECKING:
    import pandas as pd

    from eclad_rapids.methods.run import Run


def table(rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def records(frame: "pd.DataFrame") -> list[dict[str, Any]]:
    """Rows for JSON, with null for what is undefined."""
    return frame.astype(object).where(frame.notna(), None).to_dict("records")


def describe_run(run: "Run", report: Path | None = None) -> Outcome:
    from eclad_rapids.report.pages import percent
    from eclad_rapids.report.wording import headline

    concepts, attributes = run.concepts, run.attributes
    rows = [
        (
            n,
            f"{row.importance:z5.2f}",
            percent(row.area),
            headline(run._summary, n, run.class_names),
        )
        for n, row in concepts.iterrows()
    ]
    lines = [
        f"{attributes['model']['name']}: {percent(run.accuracy)} accuracy on "
        f"{attributes['n_images']:,} images in {len(run.class_names)} classes",
        "",
        table([("concept", "importance", "area", ""), *rows]),
        "",
        f"Store:  {run.path}",
        *([f"Report: {report.absolute()}"] if report else []),
    ]
    document = {
        "store": str(run.path),
        "report": report and str(report.absolute()),
        "accuracy": run.accuracy,
        "concepts": records(concepts.reset_index()),
        **attributes,
    }
    return Outcome(document, "\n".join(lines))
