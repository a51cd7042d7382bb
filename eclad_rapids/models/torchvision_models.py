"""torchvision's classifiers, segmenters and detectors, by name."""

import math
import re
from functools import partial
from typing import Any

import torch
from torch import nn
from torchvision import models
from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead

from eclad_rapids.errors import InputError, did_you_mean, first_line
from eclad_rapids.models.checkpoints import StateDict
from eclad_rapids.models.state_keys import without_wrapper_prefixes
from eclad_rapids.models.weights import ModelCard
from eclad_rapids.sources.preprocessing import Preprocessing

PREFIX = "torchvision/"
# Where each family keeps its last layer.
_HEADS = ("fc.", "classifier.", "head.", "heads.", "roi_heads.box_predictor.cls_score.")
# The bias that a one-stage detector has for each class and anchor, and the number of anchors.
_ANCHORED = {
    "retinanet": ("head.classification_head.cls_logits.bias", 9),
    "fcos": ("head.classification_head.cls_logits.bias", 1),
    "ssd300": ("head.classification_head.module_list.0.bias", 4),
    "ssdlite320": ("head.classification_head.module_list.0.1.bias", 6),
}
_SIDE_HEADS = re.compile(
    r"aux_classifier\.4|AuxLogits\.fc|aux[12]\.fc2|roi_heads\..*\.(mask_fcn_logits|kps_score_lowres)"
)
_SSDLITE_TAIL, _FULL_TAIL = "backbone.features.1.3.0.weight", 960
_INCEPTIONS = ("googlenet", "inception_v3")


def names() -> list[str]:
    return models.list_models(models) + _spatial_names()


def _spatial_names() -> list[str]:
    return models.list_models(models.detection) + models.list_models(models.segmentation)


def build(name: str, state: StateDict | None, pretrained: bool, n_classes: int | None) -> nn.Module:
    """Build a model with as many outputs as the head in `state`, or else `n_classes`."""
    if name not in names():
        raise InputError(f"torchvision has no image model {name!r}.{did_you_mean(name, names())}")
    if pretrained:
        module = _pretrained(name)
        return module if n_classes is None else _with_new_head(module, name, n_classes)
    state = without_wrapper_prefixes(state or {})
    key, anchors = _ANCHORED.get(name.partition("_")[0], ("", 1))
    if key in state:
        n_classes = len(state[key]) // anchors
    elif biases := sorted(k for k in state if k.startswith(_HEADS) and k.endswith(".bias")):
        n_classes = len(state[biases[-1]])
    module = _untrained(name, n_classes, state)
    if len(state.get(_SSDLITE_TAIL, ())) == _FULL_TAIL:
        _give_full_tail(module, n_classes or 91)
    _fit_side_heads(module, state)
    return module


def _give_full_tail(ssdlite: Any, n_classes: int) -> None:
    """Widen an SSDlite's last stage, as torchvision does only while it downloads ImageNet's."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    features = models.mobilenet_v3_large(norm_layer=norm).features
    split = len(ssdlite.backbone.features[0]) - 1
    ssdlite.backbone = SSDLiteFeatureExtractorMobileNet(features, split, norm)
    with torch.no_grad():
        maps = ssdlite.backbone.eval()(torch.zeros(1, 3, 320, 320))
    widths = [each.shape[1] for each in maps.values()]
    anchors = ssdlite.anchor_generator.num_anchors_per_location()
    ssdlite.head = SSDLiteHead(widths, anchors, n_classes, norm)


def _fit_side_heads(module: nn.Module, state: StateDict) -> None:
    """Give the side heads as many outputs as their weights have. Fine-tuning often skips them."""
    for name, part in module.named_modules():
        saved = state.get(f"{name}.weight")
        if saved is not None and _SIDE_HEADS.fullmatch(name):
            axis = int(isinstance(part, nn.ConvTranspose2d))
            shape = [*part.get_parameter("weight").shape]
            shape[axis] = saved.shape[axis]
            part.weight, part.bias = (
                nn.Parameter(torch.zeros(shape)),
                nn.Parameter(torch.zeros(shape[axis])),
            )


def _untrained(name: str, n_classes: int | None, state: StateDict) -> nn.Module:
    options: dict[str, Any] = {"num_classes": n_classes} if n_classes else {}
    if name in _spatial_names():
        options["weights_backbone"] = None
    if any(key.startswith("aux_classifier.") for key in state):
        options["aux_loss"] = True
    if "encoder.pos_embedding" in state and "conv_proj.weight" in state:
        cells = math.isqrt(state["encoder.pos_embedding"].shape[1])
        options["image_size"] = cells * state["conv_proj.weight"].shape[-1]
    if name in _INCEPTIONS:
        # As in their pretrained form. A checkpoint shows whether it has the extra heads.
        has_extra_heads = any(".aux" in f".{key.lower()}" for key in state)
        options |= {"aux_logits": has_extra_heads, "transform_input": True, "init_weights": True}
    return models.get_model(name, **options)


def _pretrained(name: str) -> nn.Module:
    try:
        return models.get_model(name, weights="DEFAULT")
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"Cannot get pretrained weights for {PREFIX}{name}: {first_line(error)}. Check the "
            "connection to download.pytorch.org, or give --weights (for `eclad train`: "
            "--from-scratch)."
        ) from error


def _with_new_head(pretrained: nn.Module, name: str, n_classes: int) -> nn.Module:
    """Build the model for `n_classes`, with every pretrained weight whose shape still fits."""
    module, old = _untrained(name, n_classes, {}), pretrained.state_dict()
    new = module.state_dict()
    module.load_state_dict({k: old[k] if old[k].shape == v.shape else v for k, v in new.items()})
    return module


def card(name: str, module: nn.Module, *, has_own_weights: bool) -> ModelCard:
    """Describe a model by its default weights. `name` is as the user gave it."""
    bare = name.removeprefix(PREFIX)
    default = _preprocessing(bare)
    if default is not None:
        default = default.overridden(getattr(module, "image_size", None))
    if bare in _spatial_names() and not has_own_weights:
        categories = models.get_model_weights(bare)["DEFAULT"].meta["categories"]
        return ModelCard(name, default, tuple(categories))
    if bare not in _INCEPTIONS or not has_own_weights:
        return ModelCard(name, default)
    warning = (
        f"{bare} was built with transform_input=True, as when it is fine-tuned from torchvision's "
        "weights. A checkpoint does not record that. If it was trained from scratch, build it in "
        "a function, and give --model file.py:function."
    )
    return ModelCard(name, default, warnings=(warning,))


def _preprocessing(name: str) -> Preprocessing | None:
    """Return the default weights' preprocessing, or None for a model that takes any size."""
    preset = models.get_model_weights(name)["DEFAULT"].transforms()
    if not hasattr(preset, "crop_size"):
        return None
    return Preprocessing().overridden(
        preset.crop_size, preset.mean, preset.std, interpolation=preset.interpolation.value
    )
