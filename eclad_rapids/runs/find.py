"""Finding a run's images by concept, thing, words, class, error and confidence."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from eclad_rapids._files import replacing, to_csv
from eclad_rapids._progress import log
from eclad_rapids._remote import local_file
from eclad_rapids.errors import InputError, did_you_mean, some_of
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.reviews import FindOptions
from eclad_rapids.runs import mask_export
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present
from eclad_rapids.runs.things import THING_KINDS, Thing
from eclad_rapids.sources.archives import ArchivedImages
from eclad_rapids.sources.labels import is_in_class
from eclad_rapids.sources.tiles import Tiles
from eclad_rapids.store.columns import CONCEPT_TITLES, TEXT_TITLE, free_title, read_columns
from eclad_rapids.tasks.box_answers import BoxAnswers
from eclad_rapids.tasks.task import Task

TextScores = Callable[[StoredRun, FindOptions, np.ndarray], np.ndarray]


def find_images(run: StoredRun, options: FindOptions, text_scores: TextScores) -> pd.DataFrame:
    """Return the table that `Run.find` describes, and write the files that `options` asks for."""
    run, concept = run.merged, None
    if options.concept is not None:
        concept = _region_named(run, options.concept)
    elif options.save_masks is not None:
        raise InputError("A PNG file holds the mask of one concept. Add --concept.")
    table = _ranked_table(run, options, concept, text_scores)[: options.limit]
    images = table.index.to_numpy()
    pngs = {}
    if options.save_masks is not None:
        pngs = mask_export.png_paths(run, images, Path(options.save_masks))
    if pngs or options.save_coco is not None:
        mask_export.require_known_windows(run, images)
    # An interrupted call has left these, and they need no permission to stay.
    done = set() if concept is None else mask_export.already_written(run, concept, pngs)
    out, coco = (path and local_file(path) for path in (options.out, options.save_coco))
    options = replace(options, out=out, save_coco=coco)
    files = [Path(path) for path in (out, coco) if path is not None]
    _check_paths(run, [*files, *pngs.values()], done, overwrite=options.overwrite)

    if concept is not None and pngs:
        mask_export.write_pngs(run, concept, {i: p for i, p in pngs.items() if p not in done})
    with ExitStack() as together:
        if options.save_coco is not None:
            concepts: list[mask_export.Region]
            concepts = sorted(run.summary.ranking.tolist()) if concept is None else [concept]
            partial = together.enter_context(replacing(Path(options.save_coco)))
            mask_export.write_coco(run, concepts, images, partial)
        if options.out is not None:
            added = [*CONCEPT_TITLES * (concept is not None), *[TEXT_TITLE] * bool(options.text)]
            text = to_csv(_as_manifest(run, table, added))
            together.enter_context(replacing(Path(options.out))).write_text(text, encoding="utf-8")
    return table


def _region_named(run: StoredRun, given: int | str) -> int | Thing:
    """Return a concept's number, or one of the audit's things."""
    things, words = {each.id: each for each in run.things}, str(given)
    if (thing := things.get(words)) is not None:
        if not len(thing.searched):
            raise InputError(f"{words} was not sought. Audit again with the reference networks.")
        if len(thing.searched) < run.plan.n_images:
            message = "The audit sought %s in only %d of the %d images. --text searches them all."
            log.warning(message, words, len(thing.searched), run.plan.n_images)
        return thing
    if words.partition("-")[0] in THING_KINDS and words not in run.review.named.values():
        hint = did_you_mean(words, things) or f" It has {some_of(things, 10) or 'none'}."
        raise InputError(f"The run's audit has no thing {words!r}.{hint}")
    return run.review.whole(run.review.number_of(given, run.n_concepts))


def _ranked_table(
    run: StoredRun, options: FindOptions, concept: int | Thing | None, text_scores: TextScores
) -> pd.DataFrame:
    order, is_wanted = run.answers.hardest_first(), _is_wanted(run, options)
    added: dict[str, object] = {}
    if concept is not None:
        names: tuple[int | str, str | None]
        if isinstance(concept, Thing):
            areas, names = np.zeros(run.plan.n_images), (concept.id, concept.name)
            areas[concept.outlines.images] = concept.outlines.areas
            is_wanted &= areas > 0
        else:
            counts, names = run.areas_of(concept), (concept, run.review.name(concept))
            areas = counts / run.plan.n_pixels
            is_wanted &= is_present(counts, run.plan)
        order = order[np.argsort(-areas[order], kind="stable")]
        added |= zip(CONCEPT_TITLES, (*names, areas), strict=True)
    if options.text is not None:
        added[TEXT_TITLE] = scores = text_scores(run, options, is_wanted)
        order = order[np.argsort(-scores[order], kind="stable")]
    else:
        for name in ("references", "data", "device", "workers", "scheduler"):
            warn_if_given(options, name, "without --text")
    table = run.images().rename(columns={name: f"{name}_manifest" for name in added})
    return table.assign(**added).iloc[order[is_wanted[order]]]


def _is_wanted(run: StoredRun, options: FindOptions) -> np.ndarray:
    """Say for each image whether it passes the filters other than the concept."""
    plan, task = run.plan, run.plan.task
    is_wanted = np.ones(plan.n_images, bool)
    _refuse_filters_beyond_task(task, options)
    if options.class_ is not None:
        position = _position("--class", options.class_, list(plan.class_names))
        is_wanted &= is_in_class(run.groups(), position)
    if options.predicted is not None:
        names, given = run.answers.given_by_name()
        is_wanted &= is_in_class(given, _position("--predicted", options.predicted, names))
    if options.split is not None:
        if (splits := run.splits()) is None:
            raise InputError("The run has no splits. Extract from a manifest with a column split.")
        _position("--split", options.split, list(splits.unique()))
        is_wanted &= (splits == options.split).to_numpy()
    if options.wrong:
        is_wanted &= run.is_wrong()
    for is_miss in [True] * options.missed + [False] * options.false_alarms:
        if not isinstance(run.answers, BoxAnswers):
            raise InputError(
                "--missed and --false-alarms need a detector's run on data with boxes."
            )
        is_wanted &= run.answers.count_errors(is_miss=is_miss) > 0
    low, high = options.min_confidence, options.max_confidence
    if low is not None or high is not None:
        if np.isnan(confidence := run.answers.confidence()).all():
            raise InputError("The first release stored no confidence. Extract again to get it.")
        low, high = low or 0, 1 if high is None else high
        if low > high:
            raise InputError(f"--min-confidence {low} is above --max-confidence {high}. Swap them.")
        is_wanted &= (low <= confidence) & (confidence <= high)
    return is_wanted


def _refuse_filters_beyond_task(task: Task, options: FindOptions) -> None:
    has_limit = options.min_confidence is not None or options.max_confidence is not None
    if options.predicted is not None and not task.has_model:
        raise InputError("--predicted needs a model, and this run checked only the data. Drop it.")
    if options.wrong and not (task.is_labelled and task.has_model):
        raise InputError(f"--wrong does not apply to a run of {task.title}. Drop it.")
    if has_limit and not (task.words.confidence and task.has_answers):
        raise InputError(f"A run of {task.title} has no confidence to set a limit on. Drop that.")


def _position(option: str, name: str, known: list[str]) -> int:
    if str(name) not in known:
        hint = did_you_mean(str(name), known) or f" It has {some_of(known, 10)}."
        raise InputError(f"{option} is {name!r}, which the run does not have.{hint}")
    return known.index(str(name))


def _check_paths(run: StoredRun, paths: list[Path], done: set[Path], *, overwrite: bool) -> None:
    """Refuse, before anything is written, to write over the store, the images or other files."""
    store, resolved = run.path.resolve(), [path.resolve() for path in paths]
    if inside := [path for path in resolved if path.is_relative_to(store)]:
        raise InputError(f"{inside[0]} lies inside the store. Write beside it.")
    if len(set(resolved)) < len(resolved):
        raise InputError("Two of the results would go into one file. Give each a path of its own.")
    existing = [path.resolve() for path in paths if path.exists() and path not in done]
    if folders := [path for path in existing if path.is_dir()]:
        raise InputError(f"{folders[0]} is a folder. Give the name of a file.")
    if existing and run.image_root is not None:
        source = run.source()
        images = {Path(source.address(i)).resolve() for i in range(len(source))}
        if own := [path for path in existing if path in images]:
            raise InputError(f"{own[0]} is one of the run's images. Write into another folder.")
    if existing and not overwrite:
        raise InputError(
            f"{some_of(existing, 2)} would be replaced. Choose another path, or add --overwrite."
        )


def _as_manifest(run: StoredRun, table: pd.DataFrame, added: list[str]) -> pd.DataFrame:
    """Return some rows as a manifest. The user's columns keep their titles, and ours make way."""
    rows = table.index
    if run.image_root is None:
        log.warning("The run's images came from a Dataset, so the table has indices and no paths.")
        return table
    source = run.source()
    paths = list(map(source.address, rows))
    if paths and not source.exists(rows[0]):
        log.warning("The table's paths lead to %s, where the images no longer are.", run.image_root)
    if isinstance(source, ArchivedImages | Tiles):
        log.warning("The table's rows are no files of their own, so it is no manifest.")
    answers = pd.DataFrame(run.answers.columns() | run.answers.last_columns()).reindex(rows)
    own = _own_columns(run).reindex(rows)
    answers = answers.drop(columns=list(run.plan.task.targets), errors="ignore")
    taken = {title.casefold() for title in own}
    first = pd.DataFrame({"path": paths}, rows)
    if "class" in answers and "label" not in taken:
        first["label"] = answers["class"]
    answers = answers.drop(columns="class", errors="ignore")
    answers = answers.assign(**table[added])
    answers.columns = [free_title(title, taken) for title in answers]
    return pd.concat([first, own, answers], axis=1)


def _own_columns(run: StoredRun) -> pd.DataFrame:
    """Return the columns of labels that `--targets` has named, and a manifest's other columns."""
    task, others = run.plan.task, read_columns(run.store).drop(columns="path", errors="ignore")
    titles = run.attributes["data"].get("targets") or task.label_columns
    if len(titles) == 1:  # Reading has made that one `label`, and moved any other aside.
        others = others.rename(columns={"label_manifest": "label"})
    if not task.is_labelled or not (titles or task.targets):
        return others
    if task.targets:
        labels = pd.DataFrame(run.store.read("image_label"), columns=task.targets)
    elif len(titles) == 1:
        labels = pd.DataFrame({titles[0]: run.answers.label_texts()})
    else:
        groups = pd.DataFrame(run.groups().toarray(), columns=run.plan.class_names, dtype="Int64")
        # A classifier's run has no class for a column that no image has.
        labels = (
            groups.reindex(columns=titles, fill_value=0)
            if task.has_one_label
            else groups.mask(np.isnan(run.store.read("image_label")))
        )
    return pd.concat([labels, others], axis=1)
