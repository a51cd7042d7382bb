"""A repair's counterfactuals as a torch Dataset, for those who train with their own loop."""

from collections.abc import Callable, Mapping, Sequence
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
from eclad_rapids.options.checks import AuditChoices
from eclad_rapids.options.choices import DeviceName
from eclad_rapids.options.shared import OriginOptions
from eclad_rapids.pipeline.resume import label_arrays
from eclad_rapids.references.files import find_references
from eclad_rapids.repairs.causes import choose_causes
from eclad_rapids.repairs.division import labelled_images, require_training_images
from eclad_rapids.repairs.donors import Donors, suspects_to_add
from eclad_rapids.repairs.edits import counterfactuals, draws_for
from eclad_rapids.repairs.masked_images import Scenes, pinned
from eclad_rapids.repairs.outlining import Outliner
from eclad_rapids.runs.things import unpacked
from eclad_rapids.sources.preprocessing import normalise
from eclad_rapids.sources.source import Source
from eclad_rapids.training.split import by_split
from eclad_rapids.verdicts.policy import Policy


class Counterfactuals(Dataset[tuple[torch.Tensor, Any]]):
    """A Dataset in which some causes no longer tell the class.

    An item is the model's normalised (channel, y, x) input, and the model's output for its class.
    For a multi-label model or a regressor, a float tensor of its labels takes the output's place.
    Each time that it is read, a coin decides for each cause whether it is given or removed. The
    coins follow PyTorch's seed. The items are the edits that `repair` trains on, in the data's
    own order, so add any augmentation after them.

    Parameters
    ----------
    run : Run or str or PathLike
        A run, or the path of its store.
    data : str or PathLike or Dataset, default=None
        The labelled images to wrap, without random augmentation. Of a manifest with splits, only
        the training split is used. They are searched for the causes once.
        Default: the run's files, if their folder or manifest says that they are for training.
    remove : Sequence[int or str] or int or str, default=None
        The ids of the causes, as in [3, "frame", "part-forest:cat"].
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
        Where to search for the causes. The items are on the CPU.
    references : str or PathLike, default='auto'
        The reference networks, which find the things: "auto", or a folder from `download`.
    suspect : Mapping[str, str or PathLike or Callable], default=None
        The audit's suspects that are functions, by name, since a store runs no code.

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
        references: StrPath = "auto",
        suspect: Mapping[str, StrPath | Callable[..., Any]] | None = None,
    ) -> None:
        stored = reopen_run(run)
        stored.require_model()
        plan, causes = stored.plan, choose_causes(stored, remove, flagged=flagged)

        def load_model() -> nn.Module:
            return model_of_run(stored, ModelSource(model, weights))[0]

        def own_images() -> Source:
            origin = OriginOptions(transform=transform)
            return pinned(images_of_run(stored, origin, np.arange(1)), stored)

        if data is None:
            require_training_images(stored, (), "Pass your training images as `data`")
            source = own_images()
        else:
            source = labelled_images(data, "`data`", plan, transform, pattern)
        suspects = suspects_to_add(stored, causes, AuditChoices(suspect=suspect), Policy())
        with closing(open_device(choose_device(device), plan.settings.precision)) as opened:
            outliner = Outliner(
                stored,
                causes,
                opened,
                own_images=own_images,
                load_model=load_model,
                references=lambda: find_references(references),
            )
            images = outliner.outlined(source, by_split(source)[0])
        with closing(Device()) as host:
            donors = Donors(plan, causes, [images], plan.settings.seed, suspects)
            self._edits = donors.make_edits(host)
        self._images = images
        (self._labels,) = label_arrays(plan, source).values()
        self._order = np.arange(len(images))
        if source.location is None:  # A Dataset's images are listed by class, and named by index.
            self._order = np.argsort(np.array(source.names, int))

    def __len__(self) -> int:
        return len(self._order)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, Any]:
        row, source = int(self._order[index]), self._images.source
        image = source.read_unchanged(position := int(self._images.positions[row]))
        masks = torch.from_numpy(unpacked(self._images.outlines[[row]]))
        scene = Scenes(
            torch.tensor(image.pixels[None]), masks, np.array([[*image.size, *image.window]])
        )
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        edited = counterfactuals(self._edits, scene, draws_for(rng, 1, len(self._edits)))
        label = self._labels[position]
        target = torch.tensor(label).float() if label.ndim else int(label)
        return normalise(source.preprocessing, edited)[0], target
