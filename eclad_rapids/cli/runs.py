"""The commands that make a run and use its concepts: `extract`, `layers`, `explain`, `find`."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import eclad_rapids as eclad
from eclad_rapids._formatting import counted, figure, percent, records
from eclad_rapids._remote import as_path
from eclad_rapids._terminal import printable
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, NoReport, Overwrite, StorePath, with_flags
from eclad_rapids.cli.output import check_new_report_path, concept_cell, stored_outcome, table
from eclad_rapids.errors import some_of
from eclad_rapids.options.declaration import check_options
from eclad_rapids.options.extraction import ExplainOptions, ExtractOptions
from eclad_rapids.options.reviews import FindInRunOptions

if TYPE_CHECKING:
    import pandas as pd

    from eclad_rapids.runs.stored_run import StoredRun

_PRINTED_ROWS = 20
_FILES = {"out": "Table", "save_masks": "Masks", "save_coco": "COCO"}


@with_flags(ExtractOptions)
def extract(arguments: Arguments, no_report: NoReport = False) -> Outcome:
    """Find, locate and score a model's concepts. The same command again resumes."""
    if not no_report:
        check_new_report_path(arguments)
    result = eclad.extract(**arguments)
    return describe_run(result, None if no_report else eclad.write_report(result))


def describe_run(result: "eclad.Run", report: Path | None = None) -> Outcome:
    from eclad_rapids.api.results.run import reopen_run
    from eclad_rapids.runs.wording import headline, no_local_evidence

    run = reopen_run(result).merged
    concepts, attributes = run.concepts(), run.attributes
    rows = [
        (
            concept_cell(run.review, n),
            f"{figure(row.importance):>5}",
            percent(row.area),
            headline(run.summary, n),
        )
        for n, row in concepts.loc[run.summary.report_order].iterrows()
    ]
    task, images = run.plan.task, f"{attributes['n_images']:,} images"
    if task.has_accuracy:
        opening = f"{percent(run.accuracy)} accuracy on {images} in {run.plan.n_classes} classes"
    else:
        opening = f"{task.name} on {images}. {run.answers.sentence()}"
    lines = [
        printable(f"{attributes['model']['name']}: {opening}"),
        "",
        table([("concept", "importance", "area", ""), *rows]) if rows else "No concepts.",
    ]
    if note := no_local_evidence(run):
        lines += ["", note]
    document: dict[str, Any] = {"accuracy": run.accuracy} if task.has_accuracy else {}
    document["performance"] = records(result.performance.reset_index())
    document["concepts"] = records(concepts.reset_index())
    return stored_outcome(result, report, document, "\n".join(lines))


@with_flags(ExtractOptions, "model", "weights", "size", "task", "output")
def layers(arguments: Arguments) -> Outcome:
    """List the layers that --layers takes, and mark those used by default."""
    from eclad_rapids.models import loading
    from eclad_rapids.models.architectures import build_model
    from eclad_rapids.models.behaviour import aligned_layers, checked_trace, layers_to_choose_from
    from eclad_rapids.models.hugging_face import use_image_tower
    from eclad_rapids.models.layer_choice import choose_layers

    model, weights = arguments["model"], arguments["weights"]
    if model is not None and weights is None:
        module = build_model(model, pretrained=False)  # Shapes need no download.
        module.eval()
    else:
        module = loading.load_model(model, weights)
    use_image_tower(module)
    preprocessing = loading.preprocessing_of(module).overridden(arguments["size"])
    traced = checked_trace(module, preprocessing, task=arguments["task"], part=arguments["output"])
    found, chosen = aligned_layers(traced), choose_layers(module, layers_to_choose_from(traced))
    rows = [
        (
            layer.name,
            f"{layer.height} × {layer.width}",
            layer.channels,
            "default" if layer in chosen else "",
        )
        for layer in found
    ]
    return Outcome(
        {"layers": [asdict(layer) | {"default": layer in chosen} for layer in found]},
        table([("layer", "grid", "channels", ""), *rows]),
    )


@with_flags(ExplainOptions)
def explain(
    arguments: Arguments,
    run: StorePath,
    out: Annotated[Path, Option(help="The folder to write to.")],
    overwrite: Overwrite = False,
) -> Outcome:
    """Show where a run's concepts are in new images, and how much they matter there."""
    from eclad_rapids.api.explain import explain_images
    from eclad_rapids.report.explanation_files import write_explanations
    from eclad_rapids.runs.stored_run import StoredRun

    options = ExplainOptions(**arguments)
    check_options(options)
    opened = StoredRun.open(run)
    files = opened.new_images(options.images, options.pattern)
    explain_files = partial(explain_images, opened, options)
    index = write_explanations(
        opened, explain_files, files, out, novel_beyond=options.novel_beyond, overwrite=overwrite
    )
    novel = [entry["image"] for entry in index if entry["novel_area"] > 0]
    text = (
        f"Explained {len(index)} images. {out} holds labels/, overlays/, importance.csv and "
        "legend.png."
    )
    if novel:
        text += f"\nSomething is novel in {len(novel)}: {printable(some_of(novel))}."
    return Outcome({"out": str(out), "images": index}, text)


@with_flags(FindInRunOptions)
def find(arguments: Arguments) -> Outcome:
    """List a run's images by concept, words, class or error, and save them or their masks."""
    from eclad_rapids.runs.stored_run import StoredRun

    found = eclad.find(**arguments)
    shown = found[: arguments["limit"] or _PRINTED_ROWS]
    columns = _answer_columns(StoredRun.open(arguments["run"]), shown)
    if arguments["concept"] is not None:
        columns["area"] = shown["area"].map(percent)
        names = shown["concept_name"]
        columns["concept"] = names.where(names.notna(), shown["concept"])
    if arguments["text"] is not None:
        columns["match"] = shown["text_match"].map("{:.3f}".format)

    lines = [f"{counted(len(found), 'image')}."]
    if len(shown) < len(found):
        lines[0] += f" These are the first {len(shown)}. --out and --json give them all."
    if len(shown):
        lines.insert(0, table([list(columns), *zip(*columns.values(), strict=True)]) + "\n")
    paths = {name: arguments[name] and str(as_path(arguments[name]).absolute()) for name in _FILES}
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
    if task.has_boxes:
        columns["errors"] = run.answers.error_texts(rows)
    if task.has_answers and task.words.confidence:
        confidence = run.answers.confidence()[rows]
        columns[task.words.confidence.lower()] = list(map(task.confidence_text, confidence))
    return columns
