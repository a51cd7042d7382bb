"""The fastest form of the per-pixel steps that a device can be trusted with."""

from collections.abc import Sequence

import numpy as np

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend.arrays import Array, namespace
from eclad_rapids.backend.device import OUT_OF_MEMORY, Device
from eclad_rapids.errors import first_line
from eclad_rapids.lads.assignment import NearestCentroid
from eclad_rapids.lads.cuda_kernels import CudaSteps
from eclad_rapids.lads.steps import Steps
from eclad_rapids.lads.upsampling import Matrices

_MIN_AGREEMENT, _TOLERANCE = 0.999, 1e-4


def steps_for(device: Device, matrices: Sequence[Matrices], n_concepts: int, dtype: str) -> Steps:
    """Return the fastest per-pixel steps for a device. CUDA kernels must pass a check first.

    The caller holds the device.
    """
    like = device.from_host(np.zeros(1, dtype))
    if device.kind == "cpu":
        from eclad_rapids.lads.cpu_steps import CpuSteps  # Numba is slow to import.

        return CpuSteps(matrices, n_concepts, like)
    plain = Steps(matrices, n_concepts, like)
    if device.compiler is None:
        return plain
    try:
        fused = CudaSteps(matrices, n_concepts, like, device.compiler)
        fault = _first_difference(fused, plain, device, matrices, dtype)
    except OUT_OF_MEMORY:
        raise
    except Exception as error:  # The compiler and the driver have error types of their own.
        fault = first_line(error)
    if fault is None:
        return fused
    message = f"The CUDA kernels failed their check ({fault}). Using the slower array code."
    report_fallback("kernel", message)
    return plain


def _first_difference(
    fused: Steps, plain: Steps, device: Device, matrices: Sequence[Matrices], dtype: str
) -> str | None:
    """Say where the fused and the plain steps first differ, or return None if they agree.

    They are compared on random values, in the run's own shapes.
    """
    rng = np.random.default_rng(0)
    n_images = 2
    channels = 35  # more than the 32 threads of a warp

    def random(*shape: int) -> np.ndarray:
        return device.from_host(rng.normal(size=shape).astype(dtype))

    shapes = [(n_images, m.y.shape[1], m.x.shape[1], channels) for m in matrices]
    activations = [random(*shape) for shape in shapes]
    gradients = [random(*shape) for shape in shapes]
    centroids = rng.normal(size=(plain.n_concepts, channels * len(matrices)))
    rule = NearestCentroid.on_device_of(centroids, np.ones(centroids.shape[1]), activations)
    labels = plain.assign(activations, rule)
    maps = random(n_images, 2, *plain.size)
    if device.to_host(fused.assign(activations, rule) == labels).mean() < _MIN_AGREEMENT:
        return "the labels differ"

    def tangents(steps: Steps) -> Array:
        layers = steps.tangents(activations, labels == labels[0, 0, 0])
        return namespace(labels).concat([layer.ravel() for layer in layers])

    for what, step in {
        "areas": lambda steps: steps.counts(labels),
        "sums of LADs": lambda steps: steps.lad_sums(activations, labels),
        "sums of sensitivities": lambda steps: steps.map_sums(labels, maps),
        "sensitivities": lambda steps: steps.sensitivities(activations, gradients),
        "tangents": tangents,
    }.items():
        found, wanted = (device.to_host(step(steps)) for steps in (fused, plain))
        if not np.allclose(found, wanted, rtol=0, atol=_TOLERANCE * np.abs(wanted).max()):
            return f"the {what} differ"
    return None
