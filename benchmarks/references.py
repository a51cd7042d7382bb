"""What extraction is compared with: the network's own cost, and the paper's dense arrangement."""

import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from sklearn.cluster import MiniBatchKMeans

from benchmarks.workload import Workload
from tests import oracle

_BATCH_SIZES = {"cpu": (4, 8, 16, 32), "cuda": (64, 128, 256, 512)}
_DENSE_IMAGES = {"cpu": 8, "cuda": 16}


def seconds(work: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def network_floor(load: Workload) -> float:
    """Seconds per image for one forward pass and one backward pass per class, down to the first
    tapped layer, at the best batch size and memory format. The input is already on the device."""
    model = load.network().to(load.device)

    def per_image(batch: int, layout: torch.memory_format) -> float:
        batch = max(1, batch * 224**2 // load.size**2)
        inputs = torch.randn(batch, 3, load.size, load.size, device=load.device)
        model.to(memory_format=layout)
        inputs = inputs.contiguous(memory_format=layout)

        def passes() -> None:
            oracle.run_network(model, inputs, load.layers, range(load.classes))

        passes()
        return statistics.median(seconds(passes, load.device) for _ in range(3)) / batch

    layouts = (torch.channels_last, torch.contiguous_format)
    return min(itertools.starmap(per_image, itertools.product(_BATCH_SIZES[load.device], layouts)))


def dense_baseline(load: Workload) -> float:
    """Seconds per image for Algorithm 1 as printed: dense LADs on the device, two images at a time,
    with scikit-learn's mini-batch k-means on the host. Its cost is linear in the images, so a few
    are enough. The k-means seeding, which a long run would amortise, is left out."""
    model = load.network().to(load.device, memory_format=torch.channels_last)
    files = sorted(load.folder().rglob("*.jpg"), key=lambda path: path.name)
    files, size = files[: _DENSE_IMAGES[load.device]], (load.size, load.size)
    pairs = [files[start : start + 2] for start in range(0, len(files), 2)]
    kmeans = MiniBatchKMeans(load.concepts, n_init=1, compute_labels=False, random_state=0)

    def run(pair: list, outputs: range = range(0)) -> tuple[torch.Tensor, list]:
        pixels = np.stack([Image.open(path).convert("RGB").resize(size) for path in pair])
        inputs = (torch.from_numpy(pixels).to(load.device).permute(0, 3, 1, 2) / 255 - 0.45) / 0.225
        activations, gradients = oracle.run_network(model, inputs, load.layers, outputs)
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
        classes = torch.arange(len(files), device=load.device) % load.classes
        oracle.relative_importance(
            oracle.contrastive_sensitivity(
                torch.cat(labels), torch.cat(maps, dim=1), classes, load.concepts
            )
        )

    cluster(pairs[0])
    run(pairs[0], range(load.classes))
    return seconds(whole, load.device) / len(files)
