"""`eclad find`."""

from typing import TYPE_CHECKING, Any

import eclad_rapids as eclad
from eclad_rapids._formatting import counted, figure, percent, records
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import table
from eclad_rapids.options.reviews import FindInRunOptions

if TYPE_CHECKING:
    import pandas as pd

    from eclad_rapids.runs.stored_run import StoredRun

_PRINTED_ROWS = 20
_FILES = {"out": "Table", "save_masks": "Masks", "save_coco": "COCO"}


@with_flags(FindInRunOptions)
def find(arguments: Arguments) -> Outcome:
    """List a run's images by concept, class, error or confidence, and save them or their masks."""
    from eclad_rapids.runs.stored_run import StoredRun

    found = eclad.find(**arguments)
    shown = found[: arguments["limit"] or _PRINTED_ROWS]
    columns = _answer_columns(StoredRun.open(arguments["run"]), shown)
    if arguments["concept"] is not None:
        columns["area"] = shown["area"].map(percent)
        columns["concept"] = shown["concept_name"].where(
            shown["concept_name"].notna(), shown["concept"]
        )

    lines = [f"{counted(len(found), 'image')}."]
    if len(shown) < len(found):
        lines[0] += f" These are the first {len(shown)}. --out and --json give them all."
    if len(shown):
        lines.insert(0, table([list(columns), *zip(*columns.values(), strict=True)]) + "\n")
    paths = {name: arguments[name] and str(arguments[name].absolute()) for name in _FILES}
    lines += [f"{_FILES[name] + ':':<7}{path}" for name, path in paths.items() if path]
    return Outcome({"images": records(found)} | paths, "\n".join(lines))


def _answer_columns(run: "StoredRun", shown: "pd.DataFrame") -> dict[str, Any]:
    """Return the columns of names, labels, answers and confidence that the run's task has."""
    task, rows = run.plan.task, shown.index.to_numpy()
    columns: dict[str, Any] = {"name": shown["name"]}
    if task.is_labelled:
        columns["class" if task.has_accuracy else "label"] = run.answers.label_texts(rows)
    if task.has_answers:
        columns["predicted"] = run.answers.answer_texts(rows)
    if task.has_answers and task.name == "embedding":
        columns["similarity"] = list(map(figure, run.confidence()[rows]))
    elif task.has_answers and not task.targets:
        columns["confidence"] = list(map(percent, run.confidence()[rows]))
    return columns
