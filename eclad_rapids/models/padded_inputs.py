"""Setting a model up for inputs that are already scaled and padded as its library would."""

from functools import partial
from typing import Any

import torch
from torch import nn

from eclad_rapids.models import hugging_face
from eclad_rapids.models.detectors import hold_inner_size
from eclad_rapids.sources.padding import extents_in, is_padding
from eclad_rapids.sources.preprocessing import Preprocessing, normalise

_IS_SET_UP = "_eclad_masks_fill"


def set_up_for(module: nn.Module, preprocessing: Preprocessing) -> None:
    """Keep a detector from resizing again, and tell a model such as DETR what is padding."""
    hold_inner_size(module, preprocessing)
    inner = next(filter(hugging_face.is_model, module.modules()), None)
    if preprocessing.masks_fill and inner is not None and not hasattr(inner, _IS_SET_UP):
        setattr(inner, _IS_SET_UP, True)
        fill = normalise(preprocessing, torch.tensor(preprocessing.fill)[None, None, None])
        inner.register_forward_pre_hook(partial(_add_mask, fill.flatten()), with_kwargs=True)
        inner.register_forward_hook(_scale_boxes, with_kwargs=True)


def _add_mask(fill: torch.Tensor, _module: nn.Module, args: Any, kwargs: Any) -> Any:
    inputs = (args[0] if args else kwargs["pixel_values"]).detach()
    extents = extents_in(inputs.permute(0, 2, 3, 1), fill.to(inputs), 1e-3)
    mask = ~is_padding(extents, inputs.shape[2:])
    return args, {"pixel_mask": mask.long()} | kwargs


def _scale_boxes(_module: nn.Module, _args: Any, kwargs: Any, output: Any) -> None:
    """Turn boxes that are shares of the image into shares of the padded input."""
    if "pred_boxes" in output:
        mask = kwargs["pixel_mask"].to(output["pred_boxes"])
        shares = torch.stack([mask[:, 0].mean(dim=1), mask[:, :, 0].mean(dim=1)] * 2, dim=1)
        output["pred_boxes"] = output["pred_boxes"] * shares[:, None]
