"""A repair's counterfactuals as a torch Dataset, for those who train with their own loop."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import Dataset

from eclad_rapids._files import StrPath
from eclad_rapids.api.results.run import Run, reopen_run
from eclad_rapids.backend.device import Device, choose_device, open_device
from eclad_rapids.methods.original_inputs import images_of_run, model_of_run
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.options.choices import DeviceName
from eclad_rapids.options.shared import OriginOptions
from eclad_rapids.pipeline.resume import label_arrays
from eclad_rapids.repairs.causes import choose_causes
from eclad_rapids.repairs.division import labelled_images, require_training_images
from eclad_rapids.repairs.edits import counterfactuals, edits_for
from eclad_rapids.repairs.masked_images import Scenes, pinned, with_located_masks, with_stored_masks
from eclad_rapids.repairs.side_effects import without_side_effects
from eclad_rapids.sources.preprocessing import normalise
from eclad_rapids.training.split import by_split


class Counterfactuals(Dataset[tuple[torch.Tensor, Any]]):
    """A Dataset in which some concepts or aspects no longer tell the class.

    An item is the model's normalised (channel, y, x) input, and the model's output for its class.
    For a multi-label model or a regressor, a float tensor of its labels takes the output's place.
    Each time that it is read, a coin decides for each thing whether it is given or removed. The
    coins follow PyTorch's seed. The items are the edits that `repair` trains on, in the data's
    own order, so add any augmentation after them.

    Parameters
    ----------
    run : Run or str or PathLike
        A run, or the path of its store.
    data : str or PathLike or Dataset, default=None
        The labelled images to wrap, without random augmentation. Of a manifest with splits, only
        the training split is used. They are searched for the concepts once, with the run's model.
        Default: the run's files, if their folder or manifest says that they are for training.
    remove : Sequence[int or str] or int or str, default=None
        The concepts and aspects, as in [3, "frame"].
    flagged : bool, default=False
        Take all that the audit calls a shortcut or the review calls unexpected.
    model : torch.nn.Module or str, default=None
        The run's model. With None, a library's model is built again from the store's record.
    weights : str or PathLike, default=None
        The run's weights. Needed only if the file has moved.
    transform : Callable[[Image.Image], torch.Tensor], default=None
        The run's transform, if it was made with one.
    pattern : str, default=None
        Use only those files of `data` whose names match, such as '*.jpg'.
    device : {'auto', 'cpu', 'cuda'}, default='auto'
        Where to search for the concepts. The items are on the CPU.

    Examples
    --------
    >>> import torch
    >>> edited = eclad.Counterfactuals(run, data, remove="frame")
    >>> inputs, labels = next(iter(torch.utils.data.DataLoader(edited, 4, shuffle=True)))
    >>> tuple(inputs.shape)
    (4, 3, 48, 48)
    """

    def __init__(
        self,
        run: Run | StrPath,
        data: StrPath | Dataset[object] | Sequence[tuple[object, int]] | None = None,
        *,
        remove: Sequence[int | str] | int | str | None = None,
        flagged: bool = False,
        model: nn.Module | str | None = None,
        weights: StrPath | None = None,
        transform: Callable[[Image.Image], torch.Tensor] | None = None,
        pattern: str | None = None,
        device: DeviceName = "auto",
    ) -> None:
        stored = reopen_run(run)
        plan, causes = stored.plan, choose_causes(stored, remove, flagged=flagged)

        def load_model() -> nn.Module:
            return model_of_run(stored, ModelSource(model, weights))[0]

        if data is None:
            require_training_images(stored, (), "Pass your training images as `data`")
            origin = OriginOptions(transform=transform)
            source = pinned(images_of_run(stored, origin, np.arange(1)), stored)
            images = with_stored_masks(stored, causes, source, by_split(source)[0])
        else:
            source = labelled_images(data, "`data`", plan, transform, pattern)
            with closing(open_device(choose_device(device), plan.settings.precision)) as opened:
                training = by_split(source)[0]
                images = with_located_masks(stored, causes, source, training, load_model, opened)
        with closing(Device()) as host:
            edits = edits_for(plan, causes, [images], host, plan.settings.seed)
            _, self._edits, _ = without_side_effects(plan, causes, edits, load_model, host)
        self._images = images
        (self._labels,) = label_arrays(plan, source).values()
        self._order = images.positions
        if source.location is None:  # A Dataset's images are listed by class, and named by index.
            self._order = np.argsort(np.array(source.names, int))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        position, source = int(self._order[index]), self._images.source
        pixels, masks = source.read_unchanged(position).pixels, self._images.masks_at(position)
        scene = Scenes(torch.tensor(pixels[None]), torch.tensor(masks[None]))
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        edited = counterfactuals(self._edits, scene, rng)
        label = self._labels[position]
        target = torch.tensor(label).float() if label.ndim else int(label)
        return normalise(source.preprocessing, edited)[0], target
