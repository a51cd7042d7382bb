"""Where arrays live, and how they cross between PyTorch, the array library and the host."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
from dask.system import cpu_count
from scipy import ndimage
from threadpoolctl import ThreadpoolController

from eclad_rapids._fallbacks import report_fallback
from eclad_rapids.backend import rapids
from eclad_rapids.backend.arrays import Array
from eclad_rapids.backend.mosaic import distances_by_mosaic, parts_by_strip
from eclad_rapids.backend.precision import float32_precision
from eclad_rapids.errors import InputError, require_choice
from eclad_rapids.options.choices import DEVICES

K = TypeVar("K")
T = TypeVar("T")

_THREADS_PER_BLOCK = 128
_MIN_DECODERS, _MAX_DECODERS = 4, 32
INSTALL_GPU_EXTRA = 'pip install ".[cu13]" in the source folder (docs/install.md covers CUDA 12)'
OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)

_own_cores: int | None = None


def choose_torch_device(requested: str) -> str:
    """Resolve auto, cpu or cuda for work that needs PyTorch alone."""
    require_choice("--device", requested, DEVICES)
    if requested == "cpu" or (requested == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise InputError(
            "--device cuda was asked for, but PyTorch sees no GPU here. "
            "Use --device cpu, or run `eclad doctor` to see what is missing."
        )
    return "cuda"


def choose_device(requested: str) -> str:
    """Resolve auto, cpu or cuda to the kind of device that this process will use."""
    kind = choose_torch_device(requested)
    if kind == "cuda" and find_spec("cupy") is None:
        raise InputError(
            f"There is a GPU, but CuPy is not installed. Run {INSTALL_GPU_EXTRA}, "
            "or use --device cpu."
        )
    return kind


def open_device(kind: str, precision: str | None = None) -> "Device":
    """Open a device. Without a `precision`, PyTorch's own settings for TF32 stay in force."""
    return CudaDevice(precision) if kind == "cuda" else Device(precision)


def limit_cores(cores: int) -> None:
    """Limit this process to that many cores, since the others belong to other workers."""
    global _own_cores
    _own_cores = cores
    torch.set_num_threads(cores)


@cache
def _native_thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


def decoding_threads() -> int:
    """Count the threads that decode images for a GPU.

    PyTorch's own number of threads is no guide, since it is often set to 1 on a cluster.
    """
    return min(max(_own_cores or cpu_count(), _MIN_DECODERS), _MAX_DECODERS)


def host_threads(kind: str) -> int:
    """Count the threads that a worker on that kind of device has for its work on the host."""
    return decoding_threads() if kind == "cuda" else torch.get_num_threads()


def slices(length: int, step: int) -> list[slice]:
    """Cut `range(length)` into consecutive slices of at most `step` items."""
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Device:
    """The CPU, with NumPy. Other devices override what differs."""

    kind = "cpu"
    # Per-pixel work goes in pieces of about this size. On a CPU they should stay in its cache.
    slice_bytes = 4 * 2**20
    # Turns CUDA source into a function of a kernel's name, its number of threads and arguments.
    compiler: Callable[[str], Callable[[str, int, Sequence[Any]], None]] | None = None

    def __init__(self, precision: str | None = None) -> None:
        self.torch = torch.device("cpu")
        self._precision = precision
        self.n_threads = host_threads(self.kind)
        self.threads = ThreadPoolExecutor(self.n_threads, "eclad")
        self._lock = threading.RLock()

    @property
    def is_asynchronous(self) -> bool:
        """Whether it is quicker to do needless work than to ask the device what is needed."""
        return self.kind != "cpu"

    def close(self) -> None:
        self.threads.shutdown()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Hold the device: one thread at a time computes, while others decode, read and write."""
        with (
            self._lock,
            # A caller's autocast would also apply to the backward passes.
            torch.autocast(self.torch.type, enabled=False),
            float32_precision(self._precision) if self._precision else nullcontext(),
        ):
            yield

    def on_own_stream(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Run `work` alongside the network's kernels, without holding the device."""
        return work()

    def from_torch(self, tensor: torch.Tensor) -> Array:
        return np.from_dlpack(tensor.detach())

    def to_torch(self, array: Array) -> torch.Tensor:
        return torch.from_dlpack(array)

    def from_host(self, values: np.ndarray) -> Array:
        return values

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        """Start moving a tensor to this device. The caller holds the device."""
        return tensor

    def fetch(self, arrays: Mapping[K, Array]) -> dict[K, np.ndarray]:
        """Copy arrays to the host, and wait once for all of them.

        Other threads may compute during the wait, unless the caller holds the device.
        """
        return {name: self.to_host(array) for name, array in arrays.items()}

    def download(self, tensors: Mapping[K, torch.Tensor]) -> dict[K, np.ndarray]:
        """Do what `fetch` does, for tensors."""
        with self.computing():
            arrays = {name: self.from_torch(each.contiguous()) for name, each in tensors.items()}
        return self.fetch(arrays)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Allocate the kind of host memory from which this device loads fastest."""
        return torch.empty(shape, dtype=dtype)

    @property
    def distance_library(self) -> str:
        return "scipy"

    def distances_to(self, masks: Array) -> Array:
        """Return each pixel's distance to the nearest pixel of its mask.

        The masks are (mask, y, x), and none may be empty.
        """
        return np.stack([ndimage.distance_transform_edt(~mask) for mask in masks])

    def connected_parts(self, masks: Array) -> Array:
        """Number the connected parts of (mask, y, x) masks from 1. No number is in two masks."""
        return parts_by_strip(masks, lambda strip: ndimage.label(strip)[0])

    def free_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def map_slices(self, work: Callable[[slice], T], length: int, bytes_each: int) -> list[T]:
        """Apply `work` to consecutive slices of `length` images that need `bytes_each` apiece."""
        # Equal slices, and a number of them that leaves no thread idle at the end.
        rounds = math.ceil(length / max(1, self.slice_bytes // bytes_each) / self.n_threads)
        pieces = slices(length, math.ceil(length / rounds / self.n_threads)) if length else []
        # One slice per thread. BLAS threads on top of that would fight with these and torch's.
        with _native_thread_pools().limit(limits=1, user_api="blas"):
            return list(self.threads.map(work, pieces))


class CudaDevice(Device):
    """PyTorch's current GPU, with CuPy. Both compute on the default stream, in torch's memory pool.

    Uploads and downloads have streams of their own, so they overlap with other blocks' kernels.
    """

    kind = "cuda"
    slice_bytes = 2**30

    def __init__(self, precision: str | None = None) -> None:
        import cupy

        super().__init__(precision)
        self._cupy = cupy
        self.compiler = self._compile
        self.torch = torch.device("cuda", torch.cuda.current_device())
        self._upload_stream = torch.cuda.Stream(self.torch)
        self._download_stream = torch.cuda.Stream(self.torch)
        self._per_thread = threading.local()

    def _compile(self, source: str) -> Callable[[str, int, Sequence[Any]], None]:
        module = self._cupy.RawModule(code=source)

        def launch(name: str, threads: int, arguments: Sequence[Any]) -> None:
            blocks = min(math.ceil(threads / _THREADS_PER_BLOCK), 2**20)
            module.get_function(name)((blocks,), (_THREADS_PER_BLOCK,), tuple(arguments))

        return launch

    def _allocate(self, size: int) -> Any:
        """Allocate memory for CuPy from PyTorch's pool."""
        owner = torch.empty(size, dtype=torch.uint8, device=self.torch)
        memory = self._cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, self.torch.index)
        return self._cupy.cuda.MemoryPointer(memory, 0)

    @contextmanager
    def computing(self) -> Iterator[None]:
        # CuPy uses PyTorch's pool. With two pools, one could run out while the other had room.
        cuda = self._cupy.cuda
        with (
            super().computing(),
            torch.cuda.device(self.torch),
            cuda.Device(self.torch.index),
            cuda.using_allocator(self._allocate),
        ):
            yield

    def on_own_stream(self, work: Callable[[], torch.Tensor]) -> torch.Tensor:
        # nvJPEG waits for its stream, so each thread has one that no other work is queued on.
        if not hasattr(self._per_thread, "stream"):
            self._per_thread.stream = torch.cuda.Stream(self.torch)
        stream = self._per_thread.stream
        done = torch.cuda.Event(blocking=True)
        with torch.cuda.stream(stream):
            result = work()
        done.record(stream)
        done.synchronize()
        result.record_stream(torch.cuda.current_stream(self.torch))
        return result

    def from_torch(self, tensor: torch.Tensor) -> Array:
        return self._cupy.from_dlpack(tensor.detach())

    def from_host(self, values: np.ndarray) -> Array:
        return self._cupy.asarray(values)

    def to_host(self, array: Array) -> np.ndarray:
        return self.fetch({0: array})[0]

    def send(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cuda:
            return tensor
        compute_stream = torch.cuda.current_stream(self.torch)
        with torch.cuda.stream(self._upload_stream):
            sent = tensor.to(self.torch, non_blocking=True)
        compute_stream.wait_stream(self._upload_stream)
        # Without this, the next upload could reuse memory that is still being read.
        sent.record_stream(compute_stream)
        return sent

    def fetch(self, arrays: Mapping[K, Array]) -> dict[K, np.ndarray]:
        # A blocking event sleeps. A busy wait would take a core from the decoding threads.
        arrived = torch.cuda.Event(blocking=True)
        with self.computing():
            tensors = {name: self.to_torch(array) for name, array in arrays.items()}
            self._download_stream.wait_stream(torch.cuda.current_stream(self.torch))
            with torch.cuda.stream(self._download_stream):
                copies = {
                    name: self.host_buffer(tuple(t.shape), t.dtype).copy_(t, non_blocking=True)
                    for name, t in tensors.items()
                }
            arrived.record(self._download_stream)
        arrived.synchronize()
        return {name: copy.numpy() for name, copy in copies.items()}

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, pin_memory=True)

    @property
    def distance_library(self) -> str:
        return rapids.distance_library()

    def distances_to(self, masks: Array) -> Array:
        if self.distance_library != "cucim":
            report_fallback("library", "cuCIM is not installed, so CuPy measured the distances.")
        return distances_by_mosaic(masks, rapids.distance_transform)

    def connected_parts(self, masks: Array) -> Array:
        if self.distance_library != "cucim":
            report_fallback("library", "cuCIM is not installed, so CuPy found the regions.")
        return parts_by_strip(masks, rapids.label_parts)

    def free_bytes(self) -> int:
        pooled = torch.cuda.memory_reserved(self.torch) - torch.cuda.memory_allocated(self.torch)
        return torch.cuda.mem_get_info(self.torch)[0] + pooled

    def map_slices(self, work: Callable[[slice], T], length: int, bytes_each: int) -> list[T]:
        return [work(piece) for piece in slices(length, max(1, self.slice_bytes // bytes_each))]
