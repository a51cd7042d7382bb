"""Fitting a run to the hardware: its precision and sizes, and whether there is room for it."""

import math
import os
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import psutil
from rich.filesize import decimal

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids._progress import log
from eclad_rapids.backend.device import Device, host_threads
from eclad_rapids.clustering.sample import sample_size
from eclad_rapids.errors import InputError
from eclad_rapids.execution.pools import Pool, blocks_in_flight
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.sources.source import Source
from eclad_rapids.store.group import Store

_GPU_CACHE_SHARE = 0.5
_MAX_BLOCKS = 10_000
_FILES_PER_BLOCK = 18  # 16 for the per-image arrays, and two records in the journal
_FIXED_FILES = 170
_SIGNATURE_BYTES = 1024  # of each image, kept until the run finishes
_FILES_PER_LAYER = 16


class _Sizes(NamedTuple):
    """Holds a device's default batch and block sizes, and its limit on a block's bytes."""

    batch: int  # images of 224 × 224
    block: int
    block_bytes: int


_SIZES = {"cpu": _Sizes(8, 16, 250 * 10**6), "cuda": _Sizes(128, 128, 10**9)}


def _scaled(images: int, n_pixels: int) -> int:
    """Scale a number of 224 × 224 images to images of `n_pixels`, at most doubling it."""
    return max(1, min(images * 224**2 // n_pixels, 2 * images))


def default_batch_size(device: str, n_pixels: int) -> int:
    return _scaled(_SIZES[device].batch, n_pixels)


def cache_capacity(plan: Plan, gigabytes: float | None, device: Device) -> int:
    """Return the size of a worker's cache in bytes. A GPU's default is half its free memory."""
    if gigabytes is None and device.kind == "cuda":
        return int(device.free_bytes() * _GPU_CACHE_SHARE)
    return _fixed_capacity(plan, gigabytes)


def _fixed_capacity(plan: Plan, gigabytes: float | None) -> int:
    """Return the cache's size in bytes where it does not depend on a GPU's free memory."""
    # Stored LADs stay in the system's file cache, and need no room in this one.
    default = 0.4 if plan.stores_lads else 1
    return int((default if gigabytes is None else gigabytes) * 10**9)


def _stored_bytes(plan: Plan) -> int:
    """Return the bytes of LADs and gradients that are stored for one image."""
    total = 0
    if plan.stores_lads:
        total += plan.activation_bytes
    if plan.stores_gradients:
        total += plan.n_targets * plan.activation_bytes
    return total


def with_descriptors_for(pool: Pool, plan: Plan) -> Plan:
    """Resolve `--descriptors auto`. A GPU would download them only to write them."""
    if plan.settings.descriptors != "auto":
        return plan
    settings = replace(plan.settings, descriptors="recompute" if pool.device == "cuda" else "store")
    return replace(plan, settings=settings)


def reads_lads(plan: Plan, device: str) -> bool:
    """Say whether a worker reads stored LADs back. A GPU runs the network again in less time."""
    return plan.stores_lads and device == "cpu"


def reads_gradients(plan: Plan, device: str) -> bool:
    """Say whether a worker can score from the store, without running the network again."""
    return plan.stores_gradients and reads_lads(plan, device)


def cached_bytes(plan: Plan, device: str) -> int:
    """Return the bytes that are cached for one image.

    They are its activations, its labels, and the sensitivities and pixels that scoring may need.
    """
    has_maps = plan.traits.has_sensitivities and plan.scoring == "backward"
    maps = plan.n_targets * plan.map_bytes if has_maps else 0
    pixels = 0 if reads_gradients(plan, device) else plan.n_pixels * plan.preprocessing.channels
    return plan.activation_bytes + plan.mask_bytes + maps + pixels


def _block_bytes(plan: Plan, device: str) -> int:
    """Return the bytes per image that a block holds while it is being processed."""
    return cached_bytes(plan, device) + _stored_bytes(plan)


def block_size(plan: Plan, pool: Pool, batch_size: int | None) -> int:
    """Choose how many images a block holds."""
    sizes = _SIZES[pool.device]
    wanted = _scaled(sizes.block, plan.n_pixels) * plan.traits.block_scale
    # Each block has files of its own, so a very large run takes larger blocks.
    wanted *= math.ceil(plan.n_images / wanted / _MAX_BLOCKS)
    default = min(wanted, sizes.block_bytes // _block_bytes(plan, pool.device))
    return max(1, min(max(default, batch_size or 1), math.ceil(plan.n_images / pool.size)))


def _sample_bytes(plan: Plan) -> int:
    """Return the size of the float32 sample of LADs that clustering starts from."""
    if not plan.traits.uses_lads:
        return 0
    return sample_size(plan.n_images, plan.settings.n_concepts) * plan.n_channels * 4


def disk_bytes(plan: Plan) -> int:
    """Return an upper estimate of the store's size.

    Labels are counted at a quarter of their raw size, though they compress further.
    """
    n_concepts = plan.settings.n_concepts
    results = plan.mask_bytes // 4 + n_concepts * (8 + 4 * plan.n_classes) + 4 * plan.n_classes
    results += plan.traits.captured_bytes(plan) + _SIGNATURE_BYTES
    if plan.stores_gradients:
        results += plan.n_targets * plan.map_bytes  # sensitivity maps, kept until the run finishes
    records = plan.n_blocks * n_concepts * 8 * max(plan.n_channels, 4 * plan.n_classes)
    return plan.n_images * (_stored_bytes(plan) + results) + records + _sample_bytes(plan)


def file_count(plan: Plan) -> int:
    """Count the files and folders, or inodes, that the store has just before it is finished.

    A chunk's path has a folder for each of its axes but the last.
    """
    per_block = _FILES_PER_BLOCK + 3 * len(plan.traits.captured)
    if plan.stores_lads:
        per_block += 4 * len(plan.layers)
    if plan.stores_gradients:
        per_block += len(plan.layers) * (1 + 4 * plan.n_targets) + 1
    fixed = _FIXED_FILES + _FILES_PER_LAYER * len(plan.layers)
    return plan.n_blocks * per_block + plan.n_classes * plan.traits.files_per_class + fixed


def host_memory_bytes(plan: Plan, pool: Pool, images: Source, cache_size: float | None) -> int:
    """Estimate one worker's host memory, on top of what PyTorch and the network itself need."""
    in_flight = blocks_in_flight(pool.device) * plan.block_size * _block_bytes(plan, pool.device)
    decoding = images.decoding_bytes(host_threads(pool.device))
    working = max(2 * in_flight + decoding, 3 * _sample_bytes(plan))
    if pool.device == "cuda" or not plan.traits.uses_lads:
        return working
    per_image = cached_bytes(plan, pool.device)
    if plan.stores_lads:
        per_image -= plan.activation_bytes
    wanted = math.ceil(plan.n_images / pool.size) * per_image
    return working + min(_fixed_capacity(plan, cache_size), wanted)


def free_inodes(path: Path) -> int | None:
    """Count the files that the file system can still take, or return None if it sets no limit."""
    status = os.statvfs(path) if hasattr(os, "statvfs") else None
    return status.f_favail if status and status.f_files else None


def available_memory() -> int:
    from distributed.system import MEMORY_LIMIT  # knows the limit that Slurm or a container sets

    return int(min(psutil.virtual_memory().available, MEMORY_LIMIT))


def require_disk(store: Store, needed: int, remedy: str) -> None:
    """Refuse a run that needs more disk than is free, crediting what it has already written."""
    free = shutil.disk_usage(store.path).free
    if needed > free and needed > free + store.size_on_disk():
        raise InputError(
            f"The run needs about {decimal(needed)} of disk, but only {decimal(free)} is free. "
            f"{remedy}, or put --out on a larger disk."
        )


def check_fit(
    plan: Plan, pool: Pool, store: Store, images: Source, cache_size: float | None
) -> None:
    """Say what the run needs, and refuse it if that is more than there is."""
    disk, files = disk_bytes(plan), file_count(plan)
    memory = host_memory_bytes(plan, pool, images, cache_size)
    log.info(
        "Estimate: %s of disk in %s files and folders, and %s of memory per worker besides the "
        "network's own",
        decimal(disk),
        f"{files:,}",
        decimal(memory),
    )
    remedy = "Lower --max-per-class"
    if plan.stores_lads:
        remedy = "Add --descriptors recompute, which stores no LADs or gradients"
    elif plan.traits.uses_lads:
        remedy = "--descriptors recompute is already on, so lower --max-per-class"
    require_disk(store, disk, remedy)
    inodes = free_inodes(store.path)
    if inodes is not None and inodes < files and inodes + store.inode_count() < files:
        raise InputError(
            f"The run needs about {files:,} files and folders, but the disk has only {inodes:,} "
            f"inodes free. {remedy}, or put --out on another disk."
        )
    if pool.is_local and memory * pool.size > (available := available_memory()):
        raise InputError(
            f"The run needs about {decimal(memory * pool.size)} of memory, but only "
            f"{decimal(available)} is available. Lower --cache-size, --batch-size or --workers, "
            "add --descriptors recompute, or shrink the largest images."
        )


def with_precision_of(pool: Pool, plan: Plan) -> Plan:
    """Return the plan with the precision that a new run on this pool would have."""
    if plan.settings.precision not in ("auto", "tf32"):
        return plan
    has_tf32 = pool.supports_tf32 and plan.dtype == "float32"
    return replace(plan, settings=replace(plan.settings, precision="tf32" if has_tf32 else "fp32"))


def can_resume_with(requested: str, recorded: str) -> bool:
    """Say whether a command that asks for one precision may take over a store that has another."""
    return requested == recorded or (requested == "auto" and recorded != "bf16")


def report_missing_tf32(requested: str, plan: Plan, pool: Pool) -> None:
    """Report a fallback if the user, or the run's earlier blocks, lead one to expect TF32."""
    if requested == "tf32" and plan.settings.precision == "fp32":
        message = "TF32 needs a float32 model and a recent NVIDIA GPU, so the run is in fp32."
        report_fallback("precision", message)
    elif plan.settings.precision == "tf32" and not pool.supports_tf32:
        message = "The run began in tf32, and went on in fp32 on hardware that has no TF32."
        report_fallback("precision", message)
