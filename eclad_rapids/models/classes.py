"""Matching the data's classes to the model's outputs."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from timm.data import ImageNetInfo

from eclad_rapids._progress import log
from eclad_rapids.errors import InputError, some_of

IMAGENET_CLASSES = 1000


def match_outputs(
    classes: Sequence[str],
    n_outputs: int,
    trained_names: Sequence[str] | None = None,
    class_map: Mapping[str, int] | None = None,
    dataset_labels: Mapping[str, int] | None = None,
) -> tuple[int, ...]:
    """Find the model's output for each class, from the most reliable source available."""
    is_imagenet = n_outputs == IMAGENET_CLASSES
    if class_map is not None:
        outputs = _look_up_outputs(classes, class_map, "--class-map")
    elif trained_names is not None:
        positions = {name: position for position, name in enumerate(trained_names)}
        outputs = _look_up_outputs(classes, positions, "The weights file")
    elif is_imagenet and all(len(imagenet_outputs(name)) == 1 for name in classes):
        outputs = [imagenet_outputs(name)[0] for name in classes]
        _log_matches("Matched by ImageNet name", classes, outputs)
    elif dataset_labels is not None and _are_outputs(dataset_labels, n_outputs):
        outputs = [dataset_labels[name] for name in classes]
        _log_matches("Taking the dataset's own labels as outputs", classes, outputs)
    elif n_outputs == len(classes):
        outputs = list(range(n_outputs))
        _log_matches("Taking the outputs in the classes' order", classes, outputs)
    else:
        raise InputError(_why_unmatched(classes, n_outputs))
    if beyond := [output for output in outputs if not 0 <= output < n_outputs]:
        raise InputError(
            f"The model's outputs run from 0 to {n_outputs - 1}, so it has no output "
            f"{some_of(beyond)}. Correct the labels or --class-map."
        )
    uses = Counter(outputs)
    if shared := [name for name, output in zip(classes, outputs, strict=True) if uses[output] > 1]:
        raise InputError(
            f"The classes {some_of(shared)} share an output. Merge their folders, "
            "or give each its own output with --class-map."
        )
    return tuple(outputs)


def output_for_label(
    label: str | int,
    n_outputs: int,
    trained_names: Sequence[str] | None,
    class_map: Mapping[str, int] | None,
) -> int:
    """Return the output that `--label` means, whether it is a class name or a number."""
    known = dict(class_map or {name: k for k, name in enumerate(trained_names or ())})
    imagenet = imagenet_outputs(str(label)) if n_outputs == IMAGENET_CLASSES and not known else []
    if isinstance(label, str) and label in known:
        output = known[label]
    elif len(imagenet) == 1:
        output = imagenet[0]
    else:
        output = int(label) if str(label).isdecimal() else -1
    if not 0 <= output < n_outputs:
        names = f", or one of {some_of(known, 10)}" if known else ""
        raise InputError(
            f"--label must be an output from 0 to {n_outputs - 1}{names}, not {label!r}."
        )
    return output


def name_of_output(output: int, n_outputs: int, trained_names: Sequence[str] | None) -> str:
    """Return an output's class name from training or from ImageNet, or else its number."""
    if trained_names is not None:
        return trained_names[output]
    if n_outputs == IMAGENET_CLASSES:
        return f"{imagenet_synonyms()[output][1].strip()} ({output})"
    return f"output {output}"


def _are_outputs(labels: Mapping[str, int], n_outputs: int) -> bool:
    """Say whether a dataset's labels were made for this model, and not just by counting folders."""
    is_counted = sorted(labels.values()) == list(range(len(labels)))
    return len(labels) == n_outputs if is_counted else max(labels.values()) < n_outputs


def _log_matches(how: str, classes: Sequence[str], outputs: Sequence[int]) -> None:
    log.info("%s: %s", how, some_of(map("{}={}".format, classes, outputs)))


def _look_up_outputs(classes: Sequence[str], known: Mapping[str, int], source: str) -> list[int]:
    if unknown := [name for name in classes if name not in known]:
        raise InputError(
            f"{source} names {some_of(known)}, but not {some_of(unknown)}. Rename the folders, "
            "or give every class its output with --class-map NAME=OUTPUT,..."
        )
    return [int(known[name]) for name in classes]


def _why_unmatched(classes: Sequence[str], n_outputs: int) -> str:
    if n_outputs < len(classes):
        return (
            f"The model has {n_outputs} outputs, but the data has {len(classes)} classes "
            f"({some_of(classes)}), and each needs an output of its own. Give the model's own "
            "--weights, or data with fewer classes. If its head is ordinal or a regression, wrap "
            "it in a module that returns one score per class."
        )
    reason = ""
    if n_outputs == IMAGENET_CLASSES:
        unclear = [name for name in classes if len(imagenet_outputs(name)) != 1]
        reason = f" Not the name of exactly one ImageNet class: {some_of(unclear)}."
    return (
        f"The model has {n_outputs} outputs, but the data has {len(classes)} classes "
        f"({some_of(classes)}).{reason} Give your own --weights, or say which output each class "
        f"is with --class-map {classes[0]}=OUTPUT,... If the outputs are an embedding, give the "
        "model with its classifier."
    )


def _normalised_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name).strip().lower()


def imagenet_outputs(name: str) -> list[int]:
    """Return the ImageNet outputs that have this name or synset."""
    return sorted(_imagenet_names().get(_normalised_name(name), ()))


@cache
def imagenet_synonyms() -> list[list[str]]:
    """Return a list for each ImageNet output: its synset, and then its names."""
    info = ImageNetInfo("imagenet-1k")
    return [
        [info.index_to_label_name(k), *info.index_to_description(k, detailed=False).split(",")]
        for k in range(IMAGENET_CLASSES)
    ]


@cache
def _imagenet_names() -> dict[str, set[int]]:
    outputs = defaultdict(set)
    for output, synonyms in enumerate(imagenet_synonyms()):
        for name in synonyms:
            outputs[_normalised_name(name)].add(output)
    return dict(outputs)
