"""What extraction is compared with: the network's own cost, the paper's arrangement, and CRAFT."""

import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from sklearn.cluster import MiniBatchKMeans
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workload import Workload
from eclad_rapids.backend.precision import float32_precision
from tests import oracle

_BATCH_SIZES = {"cpu": (4, 8, 16, 32), "cuda": (64, 128, 256, 512)}
_DENSE_IMAGES = {"cpu": 8, "cuda": 16}
_CRAFT_IMAGES = {"cpu": 40, "cuda": 400}


def seconds(work: Callable[[], object], device: str) -> float:
    """Time a call, including the work that it queues on a GPU."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


class Floor(NamedTuple):
    """The network's own cost, in seconds per image.

    It is measured twice, since short trials and a long stretch can differ on a shared machine.
    """

    quickest: float  # of the trials that choose the batch size and memory format
    sustained: float  # for that choice, over as many passes as two classes take on all the images


def network_floor(load: Workload) -> Floor:
    """Time the network alone, at the best batch size and memory format.

    That is one forward pass, and the method's backward passes down to the first tapped layer. The
    input is already on the device.
    """
    model = load.bare_network().to(load.device)

    def per_image(batch: int, layout: torch.memory_format, classes: int, runs: int) -> list[float]:
        inputs = torch.randn(batch, 3, load.size, load.size, device=load.device)
        model.to(memory_format=layout)
        inputs = inputs.contiguous(memory_format=layout)

        def passes(classes: int = classes) -> None:
            oracle.run_network(model, inputs, load.layers, range(classes))

        with float32_precision("tf32" if load.device == "cuda" else "fp32"):  # as `auto` has it
            passes(min(2, classes))
            return [seconds(passes, load.device) / batch for _ in range(runs)]

    batches = {max(1, batch * 224**2 // load.size**2) for batch in _BATCH_SIZES[load.device]}
    layouts = (torch.channels_last, torch.contiguous_format)
    in_trials = min(2, load.backward_passes)
    trials = {
        (batch, layout): statistics.median(per_image(batch, layout, in_trials, runs=3))
        for batch, layout in itertools.product(batches, layouts)
    }
    batch, layout = min(trials, key=trials.get)
    runs = math.ceil(in_trials * load.images / load.backward_passes / batch)
    sustained = statistics.mean(per_image(batch, layout, load.backward_passes, runs))
    return Floor(
        trials[batch, layout] if load.backward_passes == in_trials else sustained, sustained
    )


def network_flop(load: Workload) -> int:
    """Count the floating-point operations of the floor's passes for one image."""
    model, inputs = load.network(), torch.zeros(1, 3, load.size, load.size)
    with FlopCounterMode(display=False) as counter:
        oracle.run_network(model, inputs, load.layers, range(load.classes))
    return counter.get_total_flops()


def _inputs(load: Workload, files: list[Path]) -> torch.Tensor:
    size = (load.size, load.size)
    pixels = np.stack([Image.open(path).convert("RGB").resize(size) for path in files])
    return (torch.from_numpy(pixels).to(load.device).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225


def dense_baseline(load: Workload) -> float:
    """Return the seconds per image of the paper's Algorithm 1, as it is printed.

    That is dense LADs on the device, two images at a time, with scikit-learn's mini-batch k-means
    on the host. Its cost is linear in the images, so a few are enough. The k-means seeding, which a
    long run would amortise, is left out.
    """
    model = load.network().to(load.device, memory_format=torch.channels_last)
    files = sorted(load.folder().rglob("*.jpg"), key=lambda path: path.name)
    size = (load.size, load.size)
    if load.size > 224 or load.classes > 2:
        # Dense LADs take 4 GB an image at 512 px, and 200 classes take over a minute.
        files = files[:2]
        step = 1
    else:
        files = files[: _DENSE_IMAGES[load.device]]
        step = 2
    pairs = [files[start : start + step] for start in range(0, len(files), step)]
    kmeans = MiniBatchKMeans(load.concepts, n_init=1, compute_labels=False, random_state=0)

    def run(pair: list, outputs: range = range(0)) -> tuple[torch.Tensor, list]:
        activations, gradients = oracle.run_network(
            model, _inputs(load, pair), load.layers, outputs
        )
        return oracle.descriptors(activations, size), gradients

    def cluster(pair: list) -> None:
        kmeans.partial_fit(run(pair)[0].flatten(0, 2).cpu().numpy())

    def whole() -> None:
        for pair in pairs:
            cluster(pair)
        centroids = torch.from_numpy(kmeans.cluster_centers_).to(load.device)
        labels, maps = [], []
        for pair in pairs:
            lads, gradients = run(pair, range(load.classes))
            labels.append(oracle.nearest_centroid(lads, centroids))
            per_class = [oracle.sensitivities(lads, oracle.descriptors(g, size)) for g in gradients]
            maps.append(torch.stack(per_class))
            del lads
        classes = torch.arange(len(files), device=load.device) % load.classes
        oracle.relative_importance(
            oracle.contrastive_sensitivity(
                torch.cat(labels), torch.cat(maps, dim=1), classes, load.concepts
            )
        )

    cluster(pairs[0])
    run(pairs[0], range(2))
    return seconds(whole, load.device) / len(files)


def craft(load: Workload) -> float:
    """Return the seconds per image of CRAFT (Fel et al.) with its defaults.

    It finds concepts and their importances for each class. A part of the images is enough, since
    its cost is linear in them.
    """
    from craft.craft_torch import Craft

    model = load.network().to(load.device, memory_format=torch.channels_last)
    per_class = _CRAFT_IMAGES[load.device] // load.classes
    classes = [sorted(folder.iterdir())[:per_class] for folder in sorted(load.folder().iterdir())]
    batch = _BATCH_SIZES[load.device][1]

    def features(inputs: torch.Tensor) -> torch.Tensor:
        return model.forward_features(inputs.contiguous(memory_format=torch.channels_last))

    def whole(limit: int = per_class) -> None:
        for output, files in enumerate(classes):
            inputs = _inputs(load, files[:limit]).cpu()
            method = Craft(features, model.forward_head, load.concepts, batch, device=load.device)
            method.fit(inputs)
            method.estimate_importance(inputs, output)

    with warnings.catch_warnings(action="ignore"):
        whole(1)
        return seconds(whole, load.device) / sum(map(len, classes))
