"""A run's concepts in new images."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from eclad_rapids._progress import track
from eclad_rapids.backend.device import choose_device, open_device, slices
from eclad_rapids.errors import InputError, require_range
from eclad_rapids.images.decoding import read_picture
from eclad_rapids.images.folders import list_images
from eclad_rapids.images.manifests import find_files, is_manifest
from eclad_rapids.images.preparing import Prepared, prepare
from eclad_rapids.images.sources import stack_pixels
from eclad_rapids.images.transforms import Transform
from eclad_rapids.images.windows import WHY_UNKNOWN, Size, Window, labels_in_image
from eclad_rapids.lads.importance import mean_or_zero
from eclad_rapids.methods import budget
from eclad_rapids.methods.engine import Located
from eclad_rapids.methods.inputs import is_path
from eclad_rapids.methods.plan import Plan
from eclad_rapids.methods.protocol import method_named
from eclad_rapids.methods.recalling import model_of_run, transform_of_run
from eclad_rapids.methods.regions import as_labels, as_masks, no_concept
from eclad_rapids.methods.summary import ranking_of
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.store.group import Store


@dataclass(frozen=True)
class Explanation:
    """Where the concepts are in one image, and how much they matter there."""

    name: str
    predicted: str
    """The class with the highest output, or "output N" if that is none of the run's classes."""
    area: pd.Series = field(repr=False)
    """The share of the model's input that each concept covers."""
    importance: pd.DataFrame | None = field(repr=False)
    """Local importance: the mean sensitivity of a concept's pixels (rows) to a class (columns).
    Only ECLAD has one."""
    _regions: np.ndarray = field(repr=False)  # at the model's size
    _size: Size = field(repr=False)
    _window: Window = field(repr=False)
    _ranking: np.ndarray = field(repr=False)

    @property
    def masks(self) -> np.ndarray:
        """Boolean (concept, y, x), at the image's own size."""
        return self._in_image(as_masks(self._regions[None], len(self.area))[0], False)

    @property
    def labels(self) -> np.ndarray:
        """Each pixel's concept, (y, x), at the image's own size. Where masks overlap it is the most
        important one. Where there is none, as outside a crop or where the image is novel, it is
        the largest value of the array's type."""
        labels = as_labels(self._regions, self._ranking)
        return self._in_image(labels, no_concept(labels.dtype))

    @property
    def novel(self) -> np.ndarray:
        """Boolean (y, x), at the image's own size: what is unlike anything in the run's images, and
        so has no concept. Only ECLAD marks anything."""
        return self._in_image(self._is_novel(), False)

    @property
    def novel_area(self) -> float:
        """The share of the model's input that is novel."""
        return float(self._is_novel().mean())

    def _is_novel(self) -> np.ndarray:
        if self._regions.ndim == 3:
            return np.zeros(self._regions.shape[1:], bool)
        return self._regions == no_concept(self._regions.dtype)

    def _in_image(self, regions: np.ndarray, unseen: int) -> np.ndarray:
        if not self._window.is_known:
            raise InputError(f"{WHY_UNKNOWN} Explain the transformed tensors to get their masks.")
        return labels_in_image(regions, self._window, self._size, unseen)


def named_images(images: Any, pattern: str | None = None) -> list[tuple[str, Any]]:
    """Files are named by their path below the folder that holds them all, others by position."""
    is_batch = isinstance(images, torch.Tensor | np.ndarray) and images.ndim == 4
    found: list[Any] = []
    roots = []
    for item in images if is_batch or isinstance(images, list | tuple | Iterator) else [images]:
        if not is_path(item):
            found.append(item)
            continue
        path = Path(os.path.abspath(item))  # noqa: PTH100, since links should keep their names
        if not path.exists():
            raise InputError(f"{item} does not exist. Give image files, folders or a manifest.")
        if is_manifest(path):
            listed = find_files(path, pattern, labelled=False)
            found += [listed.root / name for name in listed.names]
            roots.append(listed.root)
            continue
        files = [path / name for name in list_images(path, pattern)] if path.is_dir() else [path]
        if not files:
            raise InputError(f"{item} holds no images. Give image files or folders of them.")
        found += files
        roots.append(path if path.is_dir() else path.parent)
    if not found:
        raise InputError("There are no images to explain. Give at least one.")
    root = os.path.commonpath(roots) if roots else ""
    return [
        (item.relative_to(root).as_posix() if isinstance(item, Path) else str(position), item)
        for position, item in enumerate(found)
    ]


def explain_images(
    store: Store,
    plan: Plan,
    source: ModelSource,
    named: Sequence[tuple[str, Any]],
    transform: Transform | None,
    novel_beyond: float,
    device_name: str,
    batch_size: int | None,
) -> Iterator[Explanation]:
    require_range("--batch-size", batch_size, 1)
    require_range("--novel-beyond", novel_beyond, 1)
    are_inputs = all(torch.is_tensor(item) and item.is_floating_point() for _, item in named)
    own = transform_of_run(plan.preprocessing, transform, are_inputs=are_inputs)
    module = model_of_run(store, plan, source)
    ranking = ranking_of(store.read("relative_importance"))
    kind = choose_device(device_name)
    batch_size = batch_size or budget.default_batch_size(kind, plan.n_pixels)
    with closing(open_device(kind, plan.settings.precision)) as device:
        locate = method_named(plan.settings.method).locator(store, plan, module, device, batch_size)

        def read(item: tuple[str, Any]) -> Prepared:
            name, image = item
            if isinstance(image, Path):
                image = read_picture(image, keep_depth=bool(plan.preprocessing.intensity_range))
            return prepare(image, plan.preprocessing, own, name)

        def results() -> Iterator[Explanation]:
            for rows in slices(len(named), min(batch_size, plan.block_size)):
                images = list(device.threads.map(read, named[rows]))
                located = locate(
                    stack_pixels([image.pixels for image in images], device), novel_beyond
                )
                for i, (name, _) in enumerate(named[rows]):
                    yield _explanation(plan, located, i, name, images[i], ranking)

        yield from track(results(), "Explaining", len(named))


def _explanation(
    plan: Plan, located: Located, i: int, name: str, image: Prepared, ranking: np.ndarray
) -> Explanation:
    counts, output = located.counts[i], int(located.predicted[i, 0])
    concepts, importance = pd.RangeIndex(len(counts), name="concept"), None
    if located.sums is not None:
        means = mean_or_zero(located.sums[i], counts[:, None])
        importance = pd.DataFrame(means, concepts, pd.Index(plan.class_names, name="class"))
    area = pd.Series(counts / plan.n_pixels, concepts, name="area")
    where = (located.regions[i].copy(), image.size, image.window, ranking)
    return Explanation(name, plan.output_name(output), area, importance, *where)
