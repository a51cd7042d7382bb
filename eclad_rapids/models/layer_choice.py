"""Which of a network's layers to tap."""

import re
from collections.abc import Sequence

import numpy as np
from torch import nn

from eclad_rapids.errors import InputError, did_you_mean, some_of
from eclad_rapids.models.layers import Layer
from eclad_rapids.models.loading import architecture_of
from eclad_rapids.models.wiring import Wiring

# Table 1 of the ECLAD paper, in timm's names.
PRESETS = {
    "resnet18": ("layer1.1.act2", "layer2.1.act2", "layer3.1.act2", "layer4.1.act2"),
    "resnet34": ("layer1.1.act2", "layer2.3.act2", "layer3.5.act2", "layer4.2.act2"),
    "densenet121": (
        "features.transition1.conv",
        "features.transition2.conv",
        "features.transition3.conv",
        "features.denseblock4.denselayer16.conv2",
    ),
    "efficientnet_b0": (
        "blocks.3.2.conv_pwl",
        "blocks.4.2.conv_pwl",
        "blocks.5.3.conv_pwl",
        "blocks.6.0.conv_pwl",
    ),
    "vgg16": ("features.9", "features.16", "features.23", "features.30"),
}
_AUTOMATIC_LAYERS = 4
_TRIMMED = 0.7  # of a side, which is more than any pooling or stride leaves
_AFTER_ENCODER = re.compile(r"\b(fpn|extra|neck|decoder|decode_head)\b")


def choose_layers(
    module: nn.Module, layers: Sequence[Layer], names: Sequence[str] | None = None
) -> tuple[Layer, ...]:
    """Return the named layers, else the paper's for this architecture, else four spread out."""
    known = {layer.name: layer for layer in layers}
    if names is None:
        preset = PRESETS.get(architecture_of(module) or "", ())
        if not preset or not all(name in known for name in preset):
            return _automatic_layers(module, layers)
        names = preset
    if not names or len(set(names)) < len(names):
        raise InputError(f"--layers must name one or more layers, each once, not {list(names)}.")
    for name in names:
        if name not in known:
            raise InputError(_why_unusable(name, module, layers))
    return tuple(known[name] for name in names)


def choose_fine_layers(
    module: nn.Module, layers: Sequence[Layer], names: Sequence[str] | None
) -> tuple[Layer, ...]:
    """Return the named layers, or else the stem and the stages before the coarsest one."""
    if names is not None:
        return choose_layers(module, layers, names)
    chosen = _automatic_layers(module, layers, max_stages=_AUTOMATIC_LAYERS + 1)
    resolutions = {layer.shape[:2] for layer in chosen}
    return chosen[:-1] if len(resolutions) >= _AUTOMATIC_LAYERS else chosen


def encoder_layers(layers: Sequence[Layer], wiring: Wiring) -> tuple[Layer, ...]:
    """Return the layers on the way down to the coarsest map, within any backbone or encoder.

    What follows them mostly repeats the model's answer, and so shows little of its reasons.
    """
    cells = {layer.name: layer.height * layer.width for layer in layers}
    coarsest: dict[str, float] = {}  # the fewest cells on any path that leads to each layer
    for name, sources in wiring.sources.items():
        coarsest[name] = min([cells.get(name, np.inf), *(coarsest.get(s, np.inf) for s in sources)])
    descending = [each for each in layers if coarsest.get(each.name, np.inf) >= cells[each.name]]
    # That would lose whole stages of an encoder whose attention looks at a coarser map.
    if {cells[each.name] for each in descending} == set(cells.values()):
        layers = descending
    # A backbone that returns all its stages shows up last, with the first stage's map.
    layers = [
        layer
        for before, layer in zip((*layers[:1], *layers), layers, strict=False)
        if not (before.module.startswith(f"{layer.module}.") and before.height < layer.height)
    ]
    # A neck or a head may work on the coarsest map too, and only its name tells it from a stage.
    layers = [each for each in layers if not _AFTER_ENCODER.search(each.module)] or layers
    for part in ("backbone", "encoder"):
        if inside := [layer for layer in layers if part in layer.module.split(".")]:
            layers = inside
            break
    last = min(reversed(layers), key=lambda layer: cells[layer.name], default=None)
    return tuple(layers[: layers.index(last) + 1]) if last else ()


def choose_one_layer(
    module: nn.Module, layers: Sequence[Layer], names: Sequence[str] | None
) -> Layer:
    """Return the named layer, or else the last of those that `choose_layers` gives."""
    if names is not None and len(names) != 1:
        raise InputError(f"This method works on one layer, but --layers names {len(names)}.")
    return choose_layers(module, layers, names)[-1]


def _why_unusable(name: str, module: nn.Module, layers: Sequence[Layer]) -> str:
    if calls := [layer.name for layer in layers if layer.module == name]:
        return f"The module {name!r} is called more than once. Choose a call: {some_of(calls, 9)}."
    if name in dict(module.named_modules()):
        problem = f"The module {name!r} gives no spatial map."
    else:
        hint = did_you_mean(name, (layer.name for layer in layers))
        problem = f"The model has no layer {name!r}.{hint}"
    return f"{problem} `eclad layers` lists the layers that can be used."


def _automatic_layers(
    module: nn.Module, layers: Sequence[Layer], max_stages: int = _AUTOMATIC_LAYERS
) -> tuple[Layer, ...]:
    """Choose the ends of the last stages, or with under four stages four evenly spaced blocks."""
    if not layers:
        raise InputError(
            "No module of this model gives one spatial map, or one token per patch, for each "
            "image, and ECLAD needs that. If its forward stacks several views of an image, or "
            "calls functions in place of modules, give the network inside it or use nn modules."
        )
    layers = [layer for layer in layers if not layer.module.startswith("classifier.")] or layers
    timm_stages = _timm_stages(module, layers)
    stages = _stages(timm_stages or layers)
    if len(stages) >= _AUTOMATIC_LAYERS:
        last = stages[-max_stages:]
        # Modules nested more deeply than a stage's end may be bypassed by a shortcut.
        limit = max(min(map(_depth, stage)) for stage in last)
        ends = [[m for m in stage if timm_stages or _depth(m) <= limit][-1] for stage in last]
        return tuple(sorted(ends, key=layers.index))
    blocks = _blocks(timm_stages or layers)
    if blocks[-1].has_tokens and len(blocks) > _AUTOMATIC_LAYERS:
        blocks.pop()  # After the last block, a head may read nothing but the class token.
    places = np.ceil(np.arange(1, _AUTOMATIC_LAYERS + 1) * len(blocks) / _AUTOMATIC_LAYERS)
    return tuple(blocks[int(place) - 1] for place in np.unique(places))


def _stages(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Group the layers by resolution. Trimming a map's edge starts no stage, if enough are left."""
    by_grid: dict[tuple[int, int], list[Layer]] = {}
    for layer in layers:
        by_grid.setdefault(layer.shape[:2], []).append(layer)
    merged: list[list[Layer]] = []
    for stage in by_grid.values():
        if merged and _TRIMMED < stage[0].height / merged[-1][-1].height < 1:
            merged[-1] = merged[-1] + stage
        else:
            merged.append(stage)
    return merged if len(merged) >= _AUTOMATIC_LAYERS else list(by_grid.values())


def _depth(layer: Layer) -> int:
    return layer.module.count(".")


def _blocks(layers: Sequence[Layer]) -> list[Layer]:
    """Return the model's repeated blocks.

    These are its longest series of numbered token blocks, or else the layers at the outermost
    level of nesting that has enough of them.
    """
    numbered_series: dict[str, list[Layer]] = {}
    for layer in layers:
        if layer.has_tokens and layer.name == layer.module and layer.name[-1].isdigit():
            numbered_series.setdefault(layer.name.rstrip("0123456789"), []).append(layer)
    if len(longest := max(numbered_series.values(), key=len, default=[])) >= _AUTOMATIC_LAYERS:
        return longest
    for limit in sorted(set(map(_depth, layers))):
        blocks = _innermost([layer for layer in layers if _depth(layer) <= limit])
        if len(blocks) >= _AUTOMATIC_LAYERS:
            break
    return blocks


def _innermost(layers: Sequence[Layer]) -> list[Layer]:
    """Leave out containers, whose output is that of their last child."""
    parents = {layer.module.rpartition(".")[0] for layer in layers}
    return [layer for layer in layers if layer.module not in parents]


def _timm_stages(module: nn.Module, layers: Sequence[Layer]) -> list[Layer]:
    """Return the layers that timm's `feature_info` lists, or none if they are too few."""
    described = getattr(module, "feature_info", ())
    names = {stage["module"] for stage in getattr(described, "info", described)}
    stages = [layer for layer in layers if layer.name in names]
    return stages if len(stages) >= _AUTOMATIC_LAYERS else []
