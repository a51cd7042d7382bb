"""Sizes of batches, blocks and the cache, and whether a run fits the disk and the memory."""

import math
import shutil
from typing import NamedTuple

import psutil
from rich.filesize import decimal

from eclad_rapids._progress import log
from eclad_rapids.backend.device import Device
from eclad_rapids.clustering.sample import sample_size
from eclad_rapids.errors import InputError
from eclad_rapids.execution.pools import Pool, lanes_for
from eclad_rapids.methods.plan import Plan
from eclad_rapids.store.group import Store

_GPU_CACHE_SHARE = 0.5


class _Sizes(NamedTuple):
    batch: int  # images of 224 × 224
    block: int
    block_bytes: int


_SIZES = {"cpu": _Sizes(8, 16, 250 * 10**6), "cuda": _Sizes(128, 128, 10**9)}


def _scaled(images: int, n_pixels: int) -> int:
    return max(1, min(images * 224**2 // n_pixels, 2 * images))


def default_batch_size(device: str, n_pixels: int) -> int:
    return _scaled(_SIZES[device].batch, n_pixels)


def cache_capacity(plan: Plan, gigabytes: float | None, device: Device) -> int:
    if gigabytes is None and device.kind == "cuda":
        return int(device.free_bytes() * _GPU_CACHE_SHARE)
    return _fixed_capacity(plan, gigabytes)


def _fixed_capacity(plan: Plan, gigabytes: float | None) -> int:
    # Stored LADs come back from the system's file cache almost as quickly.
    usual = 0.4 if plan.stores_lads else 1
    return int((usual if gigabytes is None else gigabytes) * 10**9)


def _stored_bytes(plan: Plan) -> int:
    """LADs and gradients, per image."""
    return plan.activation_bytes * (plan.stores_lads + plan.stores_gradients * plan.n_classes)


def cached_bytes(plan: Plan) -> int:
    """Per image: activations, labels, and the sensitivities and pixels that scoring may need."""
    maps = plan.n_classes * plan.map_bytes if plan.scoring == "backward" else 0
    pixels = 0 if plan.stores_gradients else plan.n_pixels * plan.preprocessing.channels
    return plan.activation_bytes + plan.mask_bytes + maps + pixels


def _block_bytes(plan: Plan) -> int:
    """What a block in flight holds, per image."""
    return cached_bytes(plan) + _stored_bytes(plan)


def block_size(plan: Plan, pool: Pool, batch_size: int | None) -> int:
    sizes = _SIZES[pool.device]
    usual = min(_scaled(sizes.block, plan.n_pixels), sizes.block_bytes // _block_bytes(plan))
    return max(1, min(max(usual, batch_size or 1), math.ceil(plan.n_images / pool.size)))


def _sample_bytes(plan: Plan) -> int:
    if plan.settings.method != "eclad":
        return 0
    return sample_size(plan.n_images, plan.settings.n_concepts) * plan.n_channels * 4


def disk_bytes(plan: Plan) -> int:
    """An upper estimate. Labels are counted at a quarter of their raw size, and shrink more."""
    n_concepts = plan.settings.n_concepts
    results = plan.mask_bytes // 4 + n_concepts * (8 + 4 * plan.n_classes)
    results += plan.stores_gradients * plan.n_classes * plan.map_bytes  # until the run is finished
    records = plan.n_blocks * n_concepts * 8 * max(plan.n_channels, 4 * plan.n_classes)
    return plan.n_images * (_stored_bytes(plan) + results) + records + _sample_bytes(plan)


def host_memory_bytes(plan: Plan, pool: Pool, cache_size: float | None) -> int:
    """For one worker, on top of PyTorch and the network's own working memory."""
    in_flight = lanes_for(pool.device) * plan.block_size * _block_bytes(plan)
    working = max(2 * in_flight, 3 * _sample_bytes(plan))
    if pool.device == "cuda" or plan.settings.method != "eclad":
        return working
    capacity = _fixed_capacity(plan, cache_size)
    return working + min(capacity, math.ceil(plan.n_images / pool.size) * cached_bytes(plan))


def available_memory() -> int:
    from distributed.system import MEMORY_LIMIT  # knows the limit that Slurm or a container sets

    return int(min(psutil.virtual_memory().available, MEMORY_LIMIT))


def check_fit(plan: Plan, pool: Pool, store: Store, cache_size: float | None) -> None:
    """Say what the run needs, and refuse it if that is more than there is."""
    disk, memory = disk_bytes(plan), host_memory_bytes(plan, pool, cache_size)
    log.info(
        "Estimate: %s of disk, and %s of memory per worker besides the network's own",
        decimal(disk),
        decimal(memory),
    )
    free = shutil.disk_usage(store.path).free
    if disk > free and disk > free + store.size_on_disk():
        remedy = (
            "Add --descriptors recompute, which stores no LADs or gradients"
            if plan.stores_lads
            else "--descriptors recompute is already on, so lower --max-per-class"
        )
        raise InputError(
            f"The run needs about {decimal(disk)} of disk, but only {decimal(free)} is free. "
            f"{remedy}, or put --out on a larger disk."
        )
    if pool.is_here and memory * pool.size > (available := available_memory()):
        raise InputError(
            f"The run needs about {decimal(memory * pool.size)} of memory, but only "
            f"{decimal(available)} is available. Lower --cache-size, --batch-size or --workers, "
            "or add --descriptors recompute."
        )
