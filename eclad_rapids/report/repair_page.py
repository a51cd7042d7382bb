"""The page with a repair's proof."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eclad_rapids._formatting import capitalised, percent, records
from eclad_rapids.checks.finding import DOUBT, NONE_FOUND, SHORTCUT
from eclad_rapids.errors import some_of
from eclad_rapids.repairs import conclusion
from eclad_rapids.repairs.answers import AFTER, BEFORE, UNEDITED, Answers, Experiment
from eclad_rapids.report.cause_cards import OPEN, cause_cards
from eclad_rapids.report.class_titles import ClassTitles
from eclad_rapids.report.commands import Commands, path_from
from eclad_rapids.report.pages import as_text, render
from eclad_rapids.report.pictures import changed_region, fine_uri, jpeg_uri, outlined_figure
from eclad_rapids.report.stored_pairs import StoredPairs

if TYPE_CHECKING:
    from eclad_rapids import Repair

_MAX_CLASSES, _MAX_LEFT = 12, 12
_ANSWERS = {  # the tone, the answer, and its reason
    conclusion.REPAIRED: (NONE_FOUND, "Yes.", "The model no longer goes by {}."),
    conclusion.UNUSED: (OPEN, "It was not needed.", "Neither model goes by {} in these images."),
    conclusion.INCONCLUSIVE: (
        OPEN,
        "That cannot be told yet.",
        "The proof leaves open whether {} is dealt with.",
    ),
    conclusion.WEAKENED: (
        DOUBT,
        "Not well enough.",
        "The new model does poorly on one group of images.",
    ),
    conclusion.HARMED: (SHORTCUT, "No.", "The repair has made the model worse."),
    conclusion.STILL_RELIES: (SHORTCUT, "No.", "The model still goes by {}."),
    conclusion.NOTHING_ELSE: (SHORTCUT, "No.", "Without {}, the model has little to go on."),
}


def repair_page(result: Repair, path: Path) -> str:
    answers, check = result._answers, result.check._run
    classes = classes_to_show(result)
    accuracy, reliance = (t[t["class"].isin(classes)] for t in (result.accuracy, result.reliance))
    experiments = [
        {
            "label": experiment.label,
            "names": answers.version_names(experiment),
            "accuracy": records(accuracy[accuracy["removed"] == experiment.label]),
            "reliance": records(reliance[reliance["removed"] == experiment.label]),
            "examples": _examples(answers, experiment),
        }
        for experiment in answers.experiments
    ]
    tone, answer, reason = _ANSWERS[result.outcome]
    reason = reason.format(answers.experiments[-1].subject)
    others = dict.fromkeys(each["name"] for each in result.left if each["outcome"] == SHORTCUT)
    if tone == NONE_FOUND and (others or result.failed):
        tone = DOUBT
        reason += f" But it goes by {some_of(others, 3)}, so see whether it should." * bool(others)
    left = {each["id"] for each in result.left}
    cards = cause_cards(check, result.check._verdict, StoredPairs(check))
    old = result._old_run and Commands(path, result._old_run)
    return render(
        "repair.html",
        result=result,
        tone=tone,
        answer=answer,
        reason=reason,
        removed=[_card(answers, each) for each in answers.experiments if len(each.causes) == 1],
        left=[each for each in cards if each.id in left][:_MAX_LEFT],
        right=[percent(answers.is_right[model, UNEDITED].mean()) for model in (BEFORE, AFTER)],
        limits=result.check._policy.limits,
        old=old,
        commands=Commands(path, check),
        weights=path_from(path, result.weights) or result.weights.name,
        titles=ClassTitles.of(check),
        classes=classes,
        n_classes=len(answers.class_names),
        measure=answers.measure,
        unedited=records(accuracy[accuracy["removed"].isna()]),
        groups=records(result.groups),
        experiments=experiments,
        settings=as_text({"new_weights": result.weights} | result._settings),
    )


def _card(answers: Answers, experiment: Experiment) -> dict[str, Any]:
    """Show a removed cause on an image that sways the old model, and that is usual for the new."""
    cued, versions = answers.cued_class(experiment), list(experiment.versions.values())
    rows = np.array([answers.row_of(image, cued) for image in range(answers.n_images)])
    given, removed = answers.top[:, versions][..., rows].swapaxes(0, 1)
    old, new = given != removed
    is_usual = new == (2 * (new & old).sum() > old.sum())
    example = max(answers.examples, key=lambda each: (old[each.row], is_usual[each.row]))
    first, second = example.pixels[versions]
    mask = changed_region(first, second) if experiment.causes[0].is_region else None
    pair = [
        {"src": fine_uri(example.pixels[version]), "caption": caption}
        | {"answers": _said(answers, version, rows[example.row])}
        for caption, version in zip(("With it", "Without it"), versions, strict=True)
    ]
    return {
        "title": capitalised(experiment.label),
        "pictures": [outlined_figure(first, mask), *pair],
        "sentence": f"Adding it or taking it out changed {percent(old.mean())} of the old model's "
        f"answers, and changes {percent(new.mean())} of the new model's.",
    }


def _said(answers: Answers, version: int, row: int) -> list[tuple[str, str, bool]]:
    """Return each model's name, its answer, and whether that is right."""
    return [
        (name, answers.answer_text(model, version, row), answers.is_right[model, version, row])
        for name, model in (("Old", BEFORE), ("New", AFTER))
    ]


def classes_to_show(result: Repair) -> list[str]:
    """Return all classes, or of many the cued ones and those on which a cause has most effect."""
    answers = result._answers
    if len(names := answers.class_names) <= _MAX_CLASSES:
        return list(names)
    cued = [names[answers.cued_class(experiment)] for experiment in answers.experiments]
    ranked = result.reliance.sort_values(["after", "before"], ascending=False)["class"]
    return list(dict.fromkeys([*cued, *ranked]))[:_MAX_CLASSES]


def _examples(answers: Answers, experiment: Experiment) -> list[dict[str, Any]]:
    """Return three versions each of an image of the cued class and of another class."""
    names, cued = answers.version_names(experiment), answers.cued_class(experiment)
    versions = {"unedited": UNEDITED} | {names[k]: v for k, v in experiment.versions.items()}
    is_cued = answers.classes[[answers.row_of(i, cued) for i in range(answers.n_images)]] == cued
    shown = []
    for image in (int(np.argmax(is_cued)), int(np.argmin(is_cued))):
        (example,) = (each for each in answers.examples if each.row == image)
        row = answers.row_of(image, cued)
        of_class = f"“{answers.class_names[answers.classes[row]]}”"
        shown += [
            {"src": jpeg_uri(example.pixels[version], 88), "caption": f"{of_class}, {caption}"}
            | {"answers": _said(answers, version, row)}
            for caption, version in versions.items()
        ]
    return shown
