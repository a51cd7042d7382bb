"""A stand-in GPU for PyTorch, which needs no GPU. It keeps CUDA's rules and counts the traffic.

Its tensors hold CPU data and report the device "standin". As on CUDA, they cannot be mixed with CPU
tensors (apart from scalars and indices) or read by NumPy. Every copy to or from the host is
counted, and so is every operation at which CUDA would make the host wait.

`eclad_on_stand_in` makes it the package's `device="cuda"`, as in tests/stand_in_runs.py. For plain
PyTorch, move tensors to `DEVICE` inside `with counting() as counts`.

It shows nothing about speed, streams, memory, cuDNN, CuPy, cuML, cuCIM or the fused kernels, and
does not count the waits inside them. Stand-in tensors take the place of CuPy's arrays, so an
upload by `on_device_of` counts as a wait, which it need not be in CuPy. Operators that exist only
for GPUs, such as a recurrent layer's fused cell, do not run. Importing this takes PyTorch's one
PrivateUse1 backend for good, through an experimental interface (written for torch 2.14), so give
it a process of its own.
"""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten

# The host needs a value, or the size of the result.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "nms"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_LIBRARIES = ("torch", "array_api_compat", "contextlib")


@dataclass
class Counts:
    """Bytes and waits, each by the place in the calling code."""

    uploads: Counter = field(default_factory=Counter)  # bytes from host to device
    downloads: Counter = field(default_factory=Counter)  # bytes from device to host
    syncs: Counter = field(default_factory=Counter)

    def totals(self):
        return self.uploads.total(), self.downloads.total(), self.syncs.total()

    def report(self, n_images=1, top=5):
        lines = []
        for title, by_place in vars(self).items():
            lines.append(
                f"{title}: {by_place.total():,}, or {by_place.total() / n_images:,.2f} each"
            )
            lines += [f"  {n:>12,}  {place}" for place, n in by_place.most_common(top)]
        return "\n".join(lines)


_listeners, _lock = [], threading.Lock()


@contextmanager
def counting():
    """Yield the `Counts` of what all threads do inside the block."""
    counts = Counts()
    with patch(f"{__name__}._listeners", [*_listeners, counts]):
        yield counts


def _count(kind, amount=1, cause=""):
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_code.co_filename == __file__
        or frame.f_globals.get("__name__", "").startswith(_LIBRARIES)
    ):
        frame = frame.f_back
    file = "/".join(Path(frame.f_code.co_filename).parts[-2:])
    with _lock:
        for counts in _listeners:
            getattr(counts, kind)[f"{file}:{frame.f_code.co_name} {cause}".strip()] += amount


class StandInTensor(torch.Tensor):
    """A tensor on the stand-in device. The data hang on its storage, so `x.data = y` works."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, *args, **(kwargs or {}))

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError("can't convert standin:0 device type tensor to numpy. Use Tensor.cpu().")

    def __dlpack__(self, **_options):
        raise BufferError("The host cannot read a tensor on standin:0.")

    def tolist(self):
        return self.cpu().tolist()

    def __repr__(self):
        return f"StandInTensor({_data(self)})"


def _wrap(data):
    """Put a CPU tensor on the device, with no copy and no count."""
    tensor = torch.Tensor._make_wrapper_subclass(
        StandInTensor,
        data.shape,
        data.stride(),
        data.storage_offset(),
        dtype=data.dtype,
        device=DEVICE,
    )
    tensor.untyped_storage().on_host = data.untyped_storage()
    return tensor


def _data(tensor):
    """Return a CPU view of a stand-in tensor, with no copy and no count."""
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().on_host, *layout)


def _is_here(value):
    return isinstance(value, StandInTensor)


def _is_host(value):
    return isinstance(value, torch.Tensor) and not _is_here(value)


def _copy(target, source, non_blocking=False):
    if _is_here(target) != _is_here(source):
        kind = "uploads" if _is_here(target) else "downloads"
        _count(kind, target.nbytes)
        if not non_blocking:  # CUDA then waits for the stream, in either direction.
            _count("syncs", cause=f"({kind[:-1]})")
    to, of = (_data(each) if _is_here(each) else each for each in (target, source))
    to.copy_(of)
    return target


def _keep_cuda_rules(name, args, kwargs):
    """Refuse what CUDA refuses, and count what it would copy or wait for."""
    operands = tree_leaves((args, kwargs))
    if name in _INDEXING and _is_here(args[0]):
        operands = [args[0], *args[2:]]
        for index in (index for index in args[1] if index is not None):
            if _is_host(index):
                _count("uploads", index.nbytes)
                _count("syncs", cause="(index from the host)")
            elif index.dtype == torch.bool and (name == "index" or _is_here(args[2])):
                _count("syncs", cause="(boolean index)")
    writes_to_host = name.endswith("_") and _is_host(args[0])
    if writes_to_host or any(_is_host(each) and each.ndim for each in operands):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found standin:0 and cpu, in {name}"
        )
    if name in _WAITING and kwargs.get("output_size") is None:
        _count("syncs", cause=f"({name.replace('_local_scalar_dense', 'item')})")


def _run(op, *args, **kwargs):
    """Run any operator on the CPU's data, and put its results on the device."""
    name = op.overloadpacket.__name__
    if name == "copy_":
        return _copy(*args, **kwargs)
    if name == "_copy_from":
        return _copy(args[1], args[0], *args[2:])
    is_for_host = kwargs.get("device") is not None and kwargs["device"].type == "cpu"
    if name == "_to_copy" and is_for_host:
        non_blocking = kwargs.pop("non_blocking", False)
        return _copy(torch.empty_like(_data(args[0]), **kwargs), args[0], non_blocking)
    if name == "sum" and kwargs.get("dtype") == torch.uint16:  # CuPy has this, and PyTorch has not.
        return _run(op, *args, **kwargs | {"dtype": torch.int64}).to(torch.uint16)
    _keep_cuda_rules(name, args, kwargs)
    owners = {}

    def unwrap(value):
        if _is_here(value):
            data = _data(value)
            owners[id(data)] = value, data
            return data
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def wrap(value):
        if not isinstance(value, torch.Tensor) or is_for_host:
            return value
        if id(value) not in owners or not op._schema.is_mutable:
            return _wrap(value)
        owner, _ = owners[id(value)]
        if (owner.shape, owner.stride()) != (value.shape, value.stride()):  # as after unsqueeze_
            owner.data = _wrap(value)
        return owner

    return tree_map(wrap, op(*tree_map(unwrap, args), **tree_map(unwrap, kwargs)))


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]


backend_registration._setup_privateuseone_for_python_backend("standin", _Backend())
DEVICE = torch.device("standin", 0)
# These calls pass `__torch_dispatch__` by. Most other factories are built on the first two.
_kernels = torch.library.Library("aten", "IMPL")
for _op in (
    *(aten.empty.memory_format, aten.empty_strided.default, aten._copy_from.default),
    *(aten.arange.default, aten.arange.start, aten.arange.start_step, aten.linspace.default),
    *(aten.eye.default, aten.eye.m),
):
    _kernels.impl(_op, partial(_run, _op), "PrivateUse1")


@contextmanager
def eclad_on_stand_in():
    """Make eclad_rapids' `device="cuda"` mean the stand-in, and yield the `Counts`."""
    from eclad_rapids.backend.device import CudaDevice, Device

    class StandInDevice(Device):
        kind, slice_bytes, map_slices = "cuda", CudaDevice.slice_bytes, CudaDevice.map_slices

        def __init__(self, precision=None):
            super().__init__(precision)
            self.torch = DEVICE

        def from_torch(self, tensor):
            return self.to_torch(tensor).detach()

        def to_torch(self, array):
            if not _is_here(array):
                raise TypeError(f"A {type(array).__name__} on the host was given for a device's.")
            return array

        def from_host(self, values):
            return torch.tensor(values).to(DEVICE, non_blocking=True)

        def to_host(self, array):
            return self.fetch({0: array})[0]

        def send(self, tensor):
            return tensor.to(DEVICE, non_blocking=True)

        def fetch(self, arrays):
            _count("syncs", cause="(fetch)")
            return {
                k: self.to_torch(v).to("cpu", non_blocking=True).numpy() for k, v in arrays.items()
            }

        def distances_to(self, masks):
            return _wrap(torch.tensor(super().distances_to(_data(masks).numpy())).float())

        def connected_parts(self, masks):
            return _wrap(torch.tensor(super().connected_parts(_data(masks).numpy())))

    replaced = {
        "backend.device.CudaDevice": StandInDevice,
        "backend.device.choose_torch_device": lambda asked: "cpu" if asked == "cpu" else "cuda",
        "backend.device.find_spec": lambda _name: True,
        "backend.precision.supports_tf32": lambda device: device == "cuda",
        "backend.rapids.has_cuml": lambda: False,
    }
    with ExitStack() as stack:
        for name, value in replaced.items():
            stack.enter_context(patch(f"eclad_rapids.{name}", value))
        yield stack.enter_context(counting())
