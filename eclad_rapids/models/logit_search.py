"""Working out from one trial run which part of a model's output is its logits."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from eclad_rapids.errors import InputError, some_of
from eclad_rapids.models import graph
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.logits import as_rows, is_rows
from eclad_rapids.models.output_parts import (
    Keys,
    Parts,
    feeds_no_other,
    is_named_as_features,
    is_original,
    narrowed,
    part_name,
    part_of,
    parts_of,
)
from eclad_rapids.models.spatial_outputs import (
    FoundMap,
    locate_detections,
    locate_maps,
    task_of_output,
)
from eclad_rapids.tasks.logit_location import DETECTIONS, MAP, ROWS, LogitLocation
from eclad_rapids.tasks.task import Task, task_named

_FEATURE_STEPS = re.compile(r"Relu|Gelu|Silu|Hardtanh|Hardswish|Mish|Elu|Norm")
_SQUASHING_STEPS = ("SoftmaxBackward", "SigmoidBackward")
_MIN_UNIT_EMBEDDING_WIDTH = 8  # A shorter row of saturated scores can have a norm of 1 too.


class FoundLogits(NamedTuple):
    """Holds the logits' location, and any reasons to doubt it."""

    location: LogitLocation
    rivals: tuple[str, ...] = ()  # other parts of the output that could be the logits too
    ends_like_features: bool = False  # in an activation or a normalisation, not a linear layer
    task: str | None = None  # the one that was asked for, or else that the output shows
    is_single: bool = False  # whether there is one number for each image
    maps: tuple[FoundMap, ...] = ()  # that may be a segmenter's answer; the first is `location`


class Wanted(NamedTuple):
    """Says what to look for in an output."""

    task: str | None = "classification"
    n_classes: int | None = None
    targets: tuple[str, ...] = ()  # the columns of labels, if an image has several
    part: str | None = None  # as `--output` names it


class Seen(NamedTuple):
    """Holds what a trial run has shown."""

    output: Any
    calls: Sequence[torch.Tensor]  # the argument of each softmax and sigmoid
    last_linear: torch.Tensor | None
    layers: Sequence[Layer]
    input_shape: torch.Size


def find_logits(module: nn.Module, seen: Seen, wanted: Wanted) -> FoundLogits:
    """Find what a task explains, or refuse an output that does not determine it.

    With no task, the output may show that the model is a detector, a segmenter or an embedding.
    """
    output, calls, last_linear, _, (batch, *_) = seen
    tensors, task = parts_of(output, wanted.part), wanted.task
    parts = {keys: value for keys, value in tensors.items() if is_rows(value, batch)}
    shown = task_of_output(output)
    if shown == "detection" or (shown and not parts):
        if task is not None and task_named(task).form != task_named(shown).form:
            raise InputError(
                f"The model's output is that of {shown}, not of {task}. `eclad extract` and "
                f"`eclad check` explain it with --task {shown}."
            )
        task = task or shown
    kind = Task if task is None else task_named(task)
    if kind.form == DETECTIONS:
        return FoundLogits(locate_detections(module, output), task=task)
    if kind.form == MAP:
        maps = locate_maps(output, wanted.part, seen.input_shape)
        return FoundLogits(maps[0].location, task=task, maps=tuple(maps))
    features = {keys: part for keys, part in tensors.items() if is_named_as_features(keys)}
    if kind.gives == "features":
        parts = {keys: part for keys, part in parts.items() if keys in features} or parts
    may_be_tokens = tensors if kind.gives == "features" else features if task is None else {}
    if not parts and (pooled := _pooled_tokens(may_be_tokens, seen.layers)):
        return FoundLogits(pooled, task="embedding")
    if kind.gives == "values":  # Points come in pairs or triples.
        parts |= {
            k: v
            for k, v in tensors.items()
            if v.ndim == 3 and len(v) == batch and min(v.shape[1:]) <= 4
        }
    if not parts:  # This error says what was returned instead.
        as_rows(next(iter(tensors.values())) if wanted.part else part_of(output, None), batch)
    if kind.gives != "features" and (heads := _joined_heads(parts, batch, wanted)):
        are_squashed = kind.gives == "logits" and all(
            _inexact_ending(parts[keys].reshape(batch, -1), None) for keys in heads
        )
        ending = "sigmoids" if are_squashed else None
        joined = LogitLocation(heads[0], ending, form=ROWS, further_parts=tuple(heads[1:]))
        return FoundLogits(joined, task=task)
    (keys, scores), *rivals = _likely_logits(parts, batch, wanted.n_classes).items()
    is_default = scores is part_of(output, None)
    if rivals and not is_default:
        names = some_of(part_name(keys) for keys in (keys, *dict(rivals)))
        raise InputError(
            f"The model's output has several parts that could be its logits: {names}. Choose one, "
            f"as in --output {part_name(keys)}."
        )
    rows, part = scores.reshape(batch, -1), None if is_default else keys
    others = tuple(part_name(keys) for keys, _ in rivals)
    ending, call = _exact_ending(scores, calls, batch)
    if ending is None and kind.gives == "logits":
        if sign := _sign_of_embedding(module, keys, rows):
            if task is not None:
                raise embedding_error(rows.shape[1], sign)
            return FoundLogits(LogitLocation(part, form=ROWS), others, task="embedding")
        ending = _inexact_ending(rows, last_linear)
    if kind.gives != "logits":  # Their outputs are explained as they are.
        return FoundLogits(LogitLocation(part, form=ROWS), others, task=task)
    steps = graph.after_last_weights(scores)
    return FoundLogits(
        LogitLocation(part, ending, call, kind.form),
        others,
        ending is None and any(_FEATURE_STEPS.search(step.name()) for step in steps),
        task,
        is_single=rows.shape[1] == 1,
    )


def _likely_logits(parts: Parts, batch: int, n_classes: int | None) -> Parts:
    return narrowed(
        parts,
        lambda keys, _: keys[-1:] == ("logits",),
        is_original,
        lambda keys, _: parts[keys].numel() // batch == n_classes,
        feeds_no_other,
        lambda keys, _: n_classes == 2 and parts[keys].numel() == batch,
    )


def _joined_heads(parts: Parts, batch: int, wanted: Wanted) -> list[Keys]:
    """Return the parts that together give a number for each target, if it takes several.

    They come in the order of the targets if they are named after those, and else in their own.
    """
    heads = narrowed(parts, is_original, feeds_no_other)
    widths = [part.numel() // batch for part in heads.values()]
    named = {part_name(keys).lower(): keys for keys in heads}
    names = [name.lower() for name in wanted.targets]
    if len(heads) > 1 and names and set(widths) == {1} and set(names) <= set(named):
        return [named[name] for name in names]
    if len(heads) == len(names) > 1 and set(widths) == {2} and wanted.part is None:
        raise InputError(
            f"The model returns two numbers for each of the {len(names)} targets. Wrap it in a "
            "module that returns one for each, such as a head's second logit less its first."
        )
    are_all_outputs = wanted.task in ("regression", "multilabel") and set(widths) == {1}
    fits = sum(widths) == len(wanted.targets) if wanted.targets else are_all_outputs
    return list(heads) if len(heads) > 1 and fits else []


def _pooled_tokens(parts: Parts, layers: Sequence[Layer]) -> LogitLocation | None:
    """Read an output that is one row for each token: by its class token, or else by its mean."""
    for keys, part in parts.items():
        if part.ndim == 3 and layers and layers[-1].has_tokens:
            extra = part.shape[1] - layers[-1].height * layers[-1].width
            if extra >= 0:
                return LogitLocation(keys, form=ROWS, pooling="first" if extra else "mean")
    return None


def _ending_between(logits: torch.Tensor, scores: torch.Tensor) -> str | None:
    """Name the function that turns these logits into these scores, if it is a known one."""
    if logits.shape[1] == 1:
        pair = torch.cat([-logits, logits], dim=1)
        forms = [("sigmoid", z.sigmoid()) for z in (logits, pair)]
        forms.append(("sigmoid", nn.functional.logsigmoid(logits)))
    else:
        forms = [
            ("softmax", logits.softmax(dim=1)),
            ("log-softmax", logits.log_softmax(dim=1)),
            ("sigmoids", logits.sigmoid()),
            ("sigmoids", nn.functional.logsigmoid(logits)),
        ]
    if logits.shape[1] == 2:
        forms.append(("softmax", logits.softmax(dim=1)[:, 1:]))
    for ending, form in forms:
        if form.shape == scores.shape and torch.allclose(form.to(scores), scores, 1e-3, 1e-6):
            return ending
    return None


def _exact_ending(
    scores: torch.Tensor, calls: Sequence[torch.Tensor], batch: int
) -> tuple[str | None, int | None]:
    """Find the softmax or sigmoid call that takes the logits, and return its ending and position.

    The position counts from the end. For a softmax of a softmax, it is that of the first.
    """
    found: tuple[str | None, int | None] = (None, None)
    for position in range(-1, -len(calls) - 1, -1):
        before = calls[position]
        # Saturated members of an ensemble each equal their mean, so the values are not enough.
        if is_rows(before, batch) and graph.depends_only_on(scores, {before.grad_fn}):
            ending = _ending_between(before.reshape(batch, -1), scores.reshape(batch, -1))
            if ending is not None:
                found = (ending, position)
                scores = before
    return found


def _inexact_ending(scores: torch.Tensor, last_linear: torch.Tensor | None) -> str | None:
    """Recognise probabilities that were averaged, cut down or computed by hand."""
    last_steps = graph.after_last_weights(scores)
    steps = [s for s in last_steps if s.name().startswith(_SQUASHING_STEPS)]
    is_squashed = bool(steps) and graph.depends_only_on(scores, steps)
    is_log = any(step.name().startswith("LogBackward") for step in last_steps)
    is_single = scores.shape[1] == 1
    is_positive = bool((scores >= 0).all())
    if is_positive and not is_single:
        adds_to_one = torch.allclose(scores.sum(dim=1), scores.new_ones(()), atol=1e-4)
        if adds_to_one or (is_squashed and all("Softmax" in step.name() for step in steps)):
            return "softmax"
    if is_positive and (scores <= 1).all() and not is_log:
        by_hand = last_linear is not None and _ending_between(last_linear, scores) is not None
        if is_squashed or by_hand:
            return "sigmoid" if is_single else "sigmoids"
    if is_squashed and not is_log and scores.isfinite().all():
        raise InputError(
            "The model rescales or adds up the results of a sigmoid or a softmax, so its output "
            "is neither logits nor probabilities. Wrap it in a module that returns its logits, or "
            "add --task regression if it is a measurement."
        )
    return None


def _sign_of_embedding(module: nn.Module, keys: Keys, rows: torch.Tensor) -> str | None:
    """Say what shows that an output is an embedding, if anything does."""
    if getattr(module, "num_classes", None) == 0 and not graph.applies_weights_last(rows):
        return "its num_classes is 0"
    if is_named_as_features(keys):
        return f"it is named {keys[-1]!r}"
    has_unit_length = torch.allclose(rows.norm(dim=1), rows.new_ones(()), atol=1e-4)
    is_spread = rows.shape[1] >= _MIN_UNIT_EMBEDDING_WIDTH and (rows.abs().amax(1) < 0.99).all()
    return "it has a length of 1" if has_unit_length and is_spread else None


def embedding_error(width: int, sign: str) -> InputError:
    return InputError(
        f"The model returns an embedding of {width} features, not class scores: {sign}. Give the "
        "model together with its classifier, train one with `eclad train`, or explain it with "
        "--task embedding."
    )
