"""`eclad find`."""

import eclad_rapids as eclad
from eclad_rapids._formatting import counted, percent, records
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import table
from eclad_rapids.options.reviews import FindInRunOptions

_PRINTED_ROWS = 20
_FILES = {"out": "Table", "save_masks": "Masks", "save_coco": "COCO"}


@with_flags(FindInRunOptions)
def find(arguments: Arguments) -> Outcome:
    """List a run's images by concept, class, error or confidence, and save them or their masks."""
    found = eclad.find(**arguments)
    shown = found[: arguments["limit"] or _PRINTED_ROWS]
    columns = {"name": shown["name"], "class": shown["class"]}
    for title, name in (("predicted", "predicted_name"), ("confidence", "confidence")):
        columns[title] = shown[f"{name}_model" if f"{name}_model" in shown else name]
    columns["confidence"] = columns["confidence"].map(percent)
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
