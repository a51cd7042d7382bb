"""The commands that show any kind of store: `report` and `info`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids._progress import log
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Cases, MovedData, Overwrite, StorePath
from eclad_rapids.cli.output import table
from eclad_rapids.cli.runs import describe_run
from eclad_rapids.cli.scores import describe_consistency, describe_fairness
from eclad_rapids.cli.studies import describe_study
from eclad_rapids.options.choices import WEIGHTS_SUFFIXES


def report(
    run: StorePath,
    out: Annotated[Path | None, Option(help="The HTML file. Default: beside the store.")] = None,
    overwrite: Overwrite = False,
    cases: Cases = None,
    data: MovedData = None,
) -> Outcome:
    """Write a run's report, as one offline HTML file."""
    path = eclad.write_report(run, out, overwrite=overwrite, cases=cases, data=data).absolute()
    return Outcome({"report": str(path)}, f"Report: {path}")


def info(
    run: StorePath,
    verify: Annotated[bool, Option("--verify", help="Also test every chunk's checksum.")] = False,
) -> Outcome:
    """Print the results and settings that a store holds, a study's table, or weights' repairs."""
    from eclad_rapids.store.group import Store

    if run.suffix.lower() in WEIGHTS_SUFFIXES and run.is_file():
        return _describe_repairs(run)
    result = eclad.open_result(run)
    if isinstance(result, eclad.StudyResult):
        for store in result.cells["store"].dropna():
            Store.open_finished(run / store).verify(checksums=verify)
        return replace(describe_study(result), is_broken=False)
    Store(result.path).verify(checksums=verify)
    attributes = result.attributes
    if isinstance(result, eclad.Run):
        outcome, settings = describe_run(result), result.settings
    elif isinstance(result, eclad.Consistency):
        outcome, settings = describe_consistency(result), attributes["settings"]
    else:
        outcome, settings = describe_fairness(result), attributes["settings"]
    for warning in result.warnings:
        log.warning("%s", warning)
    for fallback in attributes.get("fallbacks", []):
        log.warning("%s", fallback["message"])
    seconds = {f"seconds in {stage}": time for stage, time in attributes["seconds"].items()}
    return Outcome(outcome.document, f"{outcome.text}\n\n{table((settings | seconds).items())}")


def _describe_repairs(path: Path) -> Outcome:
    from eclad_rapids.models.weights import WeightsFile

    records = WeightsFile.read(path).repairs
    repairs = [{key: each[key] for key in ("removed", "outcome", "training")} for each in records]
    rows = [
        (", ".join(each["label"] for each in record["removed"]), record["outcome"] or "not tested")
        for record in repairs
    ]
    text = table([("removed", "outcome"), *rows]) if rows else "These weights record no repair."
    return Outcome({"weights": str(path.absolute()), "repairs": repairs}, text)
