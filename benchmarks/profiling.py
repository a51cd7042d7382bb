"""Where the time of one extraction goes."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.measuring import timed_extract, warm_up
from benchmarks.references import network_flop
from benchmarks.workload import Workload
from eclad_rapids.backend.device import Device
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.models.network import Network

_OPERATORS_SHOWN = 3
_STEPS = [  # No step calls another, so no time is counted twice.
    ("network", Network, "forward"),
    ("network", torch.autograd, "grad"),
    ("store_writes", ExtractionWorker, "write"),
    ("per_pixel_steps", Device, "map_slices"),
    ("decoding", ExtractionWorker, "decode"),
]


@contextmanager
def _step_clocks() -> Iterator[Counter[str]]:
    """Patch each of `_STEPS` to add its seconds to the counter that this yields."""
    spent = Counter[str]()

    def clocked(step: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[step] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as patches:
        for step, owner, name in _STEPS:
            patches.enter_context(patch.object(owner, name, clocked(step, getattr(owner, name))))
        yield spent


def _operator_seconds(profiler: torch.profiler.profile, device: str) -> Counter[str]:
    """Sum the seconds of each PyTorch operator, with all convolutions as one."""
    clock = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    spent = Counter[str]()
    for event in profiler.key_averages():
        if event.key.startswith("aten::"):
            name = "convolutions" if "conv" in event.key else event.key.removeprefix("aten::")
            spent[name] += getattr(event, clock) / 1e6
    return spent


def shares(load: Workload, options: dict[str, Any]) -> dict[str, Any]:
    """Profile one extraction, and return the share of its time in each step and operator.

    Steps are on the host's clock and operators on the device's. On a GPU, steps overlap.
    """
    timed_extract(warm_up(load), options)
    with torch.profiler.profile() as profiler, _step_clocks() as steps:
        taken, run = timed_extract(load, options)
    steps["first_fit"] = run.attributes["seconds"]["fit"]
    steps["the_rest"] = taken - steps.total()
    operators = _operator_seconds(profiler, load.device)
    return {
        "ms_per_image": 1000 * taken / load.images,
        "percent_in_steps": {name: 100 * spent / taken for name, spent in steps.most_common()},
        "percent_in_operators": {
            name: 100 * spent / taken for name, spent in operators.most_common(_OPERATORS_SHOWN)
        },
        "convolution_gflops": network_flop(load) * load.images / operators["convolutions"] / 1e9,
    }
