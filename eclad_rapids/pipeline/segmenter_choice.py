"""Settling how a segmenter is read, by trying it on a few of the images and their masks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import nn
from torch.nn import functional

from eclad_rapids._progress import log, quiet
from eclad_rapids._remote import as_path
from eclad_rapids.errors import InputError
from eclad_rapids.models import segmenters
from eclad_rapids.models.files.yolo import Yolo
from eclad_rapids.models.logits import undo_ending
from eclad_rapids.models.moved_patch import map_margins
from eclad_rapids.models.spatial_outputs import read_map
from eclad_rapids.models.tracing import Trace, model_input, run_once
from eclad_rapids.options.checks import CheckOptions
from eclad_rapids.options.shared import TaskOptions
from eclad_rapids.sources.boxes.drawn_masks import drawn_masks
from eclad_rapids.sources.boxes.formats import annotations_at
from eclad_rapids.sources.mask_legend import read_legend
from eclad_rapids.sources.masks import MaskFiles, mask_folder, match_masks
from eclad_rapids.sources.selection import readable_sample
from eclad_rapids.sources.source import Source
from eclad_rapids.sources.windows import Size, shrunk_to
from eclad_rapids.tasks.logit_location import LogitLocation

_IMAGES, _MASKS, _MAX_SIDE = 12, 48, 96


class Segmenter(NamedTuple):
    """Holds a segmenter, and what is known of it before it has seen an image."""

    module: nn.Module
    class_names: Sequence[str] | None
    is_usually_softmax: bool  # as in torchvision and Hugging Face
    needs_background: bool  # as it does unless the user has named the classes
    retrace: Callable[[str], Trace]  # for another part of its output


class _Sample(NamedTuple):
    pixels: np.ndarray  # (image, y, x, channel)
    marked: np.ndarray | None  # as `Maps` has it


def with_settled_map(
    model: Segmenter, traced: Trace, images: Source, asked: TaskOptions, masks: CheckOptions | None
) -> Trace:
    """Return a segmenter's trace with its final map, that map's area, and what the outputs mean."""
    found, used = traced.found.maps, images.preprocessing
    if isinstance(model.module, Yolo):  # All is known of its map, so nothing need be probed.
        known = replace(found[0].location, is_independent=True, background=None)
        return replace(traced, found=traced.found._replace(location=known))
    if asked.map_margin is not None and 2 * asked.map_margin >= min(used.size):
        raise InputError(f"--map-margin {asked.map_margin} leaves nothing of the input. Lower it.")

    def placed(location: LogitLocation) -> LogitLocation:
        if asked.map_margin is not None:
            return replace(location, margins=(int(asked.map_margin),) * 4)
        return replace(location, margins=map_margins(model.module, used, location))

    locations, chosen = [placed(each.location) for each in found], 0
    if len(found) > 1 or traced.n_outputs > 1:
        maps = _maps(model.module, images, locations, masks)
        if len(found) > 1:
            chosen = segmenters.final_map(found, maps)
            log.info("Of the model's %d maps, taking --output %s", len(found), found[chosen].name)
            traced = model.retrace(found[chosen].name) if chosen else traced
        if traced.n_outputs > 1:
            locations[chosen] = _with_meaning(model, locations[chosen], maps[chosen], asked)
    if any((location := locations[chosen]).margins):
        log.info(
            "The map leaves out %d, %d, %d and %d pixels: top, left, bottom, right",
            *location.margins,
        )
    return replace(traced, found=traced.found._replace(location=location))


def _with_meaning(
    model: Segmenter, location: LogitLocation, maps: segmenters.Maps, asked: TaskOptions
) -> LogitLocation:
    """Record whether a map's outputs compete, and which is then the background."""
    if asked.activation is not None:
        if location.ending not in (None, asked.activation, f"{asked.activation}s"):
            raise InputError(f"The model applies its own {location.ending}. Drop --activation.")
        is_independent = asked.activation == "sigmoid" and location.ending is None
    else:
        is_independent = location.ending is None and segmenters.are_independent(
            maps, is_usually_softmax=model.is_usually_softmax
        )
    location = replace(location, is_independent=is_independent, background=None)
    if not location.competes:
        log.info("Taking each output to have a sigmoid of its own")
        return location
    background = segmenters.background_of(maps, model.class_names, is_needed=model.needs_background)
    if model.needs_background:
        taken = "no output" if background is None else f"output {background}"
        log.info("Taking %s for the background. --class-map chooses other classes.", taken)
    return replace(location, background=background)


def _maps(
    module: nn.Module,
    images: Source,
    locations: Sequence[LogitLocation],
    masks: CheckOptions | None,
) -> list[segmenters.Maps]:
    """Run a sample through the model, and return each of its maps within the area of all."""
    used = images.preprocessing
    size = shrunk_to(used.size, _MAX_SIDE)
    pixels, marked = _sample(images, masks, size)
    blank = np.broadcast_to(np.median(pixels[:, ::4, ::4], axis=(0, 1, 2)), pixels.shape[1:])
    margins = np.array([each.margins for each in locations]) * np.tile(
        np.divide(size, used.size), 2
    )
    margins = margins.round().astype(int)
    top, left, bottom, right = margins.max(axis=0).clip(0)
    common = np.s_[..., top : size[0] - bottom, left : size[1] - right]
    found: list[list[np.ndarray]] = [[] for _ in locations]
    for inputs in model_input(module, used, np.concatenate([pixels, blank[None]])):
        output = run_once(module, inputs)
        for own, location, (t, l, b, r) in zip(found, locations, margins.tolist(), strict=True):  # noqa: E741
            logits = undo_ending(location.ending, read_map(location, output, 1)).float()
            logits = functional.interpolate(
                logits, (size[0] - t - b, size[1] - l - r), mode="nearest-exact"
            )
            own.append(functional.pad(logits, (l, r, t, b))[0].cpu().numpy()[common])
    marked = None if marked is None else marked[common]
    return [segmenters.Maps(np.stack(own[:-1]), own[-1], marked) for own in found]


def _sample(images: Source, masks: CheckOptions | None, size: Size) -> _Sample:
    """Read some images, and if there are masks, those with the most marked in them."""
    with suppress(InputError), quiet():  # The audit reads all the masks, and says what is wrong.
        if masks is not None and (found := _sample_with_masks(images, masks, size)) is not None:
            return found
    decoded = readable_sample(images, _IMAGES).values()
    return _Sample(np.stack([each.pixels for each in decoded]), None)


def _sample_with_masks(images: Source, masks: CheckOptions, size: Size) -> _Sample | None:
    root = None if images.location is None else as_path(images.location)
    own = None if images.annotations is None else images.annotations.path
    given = as_path(masks.masks) if masks.masks else own
    is_beside = root is not None and root.is_dir() and mask_folder(None, root) != root
    if masks.ignore_masks or not (given or is_beside):
        return None
    folder, unknown = mask_folder(given, root), np.empty(0)
    if annotations_at(folder) is not None:
        files: MaskFiles = drawn_masks(folder, images.names, unknown, unknown)
    else:
        here = set(images.names) if folder == root else set()
        matched = match_masks(folder, images.names, [""] * len(images), here, (), some_suffice=True)
        files = MaskFiles(folder, matched, unknown, unknown)
    names = files.files
    having = [index for index, name in enumerate(names) if name is not None]
    decoded = readable_sample(images.subset(having), _MASKS)
    pixels, sizes, windows, _ = zip(*decoded.values(), strict=True)
    if np.isnan(windows).any():
        return None
    chosen_files = [names[having[k]] for k in decoded]
    files = replace(
        files, files=chosen_files, image_sizes=np.array(sizes), windows=np.array(windows)
    )
    legend = read_legend(folder, masks, map(files.census, range(len(pixels))), all_matter=True)
    if legend.background is None:
        return None
    values = np.stack([files.read(k, size, legend) for k in range(len(pixels))])
    marked = np.where(np.isin(values, list(legend.void)), np.nan, values != legend.background)
    chosen = np.argsort(~(marked == 1).any(axis=(1, 2)), kind="stable")[:_IMAGES]
    return _Sample(np.stack([pixels[k] for k in chosen]), marked[chosen])
