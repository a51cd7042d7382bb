"""The page with a repair's proof."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from eclad_rapids._formatting import records
from eclad_rapids.repairs.answers import AFTER, BEFORE, UNEDITED, Answers, Experiment
from eclad_rapids.report.pages import as_text, render
from eclad_rapids.report.pictures import jpeg_uri

if TYPE_CHECKING:
    from eclad_rapids import Repair

_MAX_CLASSES = 12


def repair_page(result: Repair) -> str:
    answers = result._answers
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
    return render(
        "repair.html",
        result=result,
        classes=classes,
        n_classes=len(answers.class_names),
        measure=answers.measure.capitalize(),
        unedited=records(accuracy[accuracy["removed"].isna()]),
        groups=records(result.groups),
        experiments=experiments,
        settings=as_text({"new_weights": result.weights} | result._settings),
    )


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
        about = {"name": example.name, "class": answers.class_names[answers.classes[row]]}
        for caption, version in versions.items():
            texts = [answers.answer_text(model, version, row) for model in (BEFORE, AFTER)]
            said = list(zip(texts, answers.is_right[:, version, row], strict=True))
            source = jpeg_uri(example.pixels[version], 88)
            shown.append(about | {"src": source, "caption": caption, "answers": said})
    return shown
