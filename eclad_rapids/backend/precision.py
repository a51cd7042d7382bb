"""Whether PyTorch may round float32 values inside convolutions and matrix products.

TF32 is the faster format of NVIDIA GPUs since Ampere, with 10 bits of mantissa in place of 23.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def supports_tf32(device: str) -> bool:
    """Say whether this process can compute in TF32 on that kind of device."""
    if device != "cuda" or os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    return torch.cuda.get_device_capability() >= (8, 0)


@contextmanager
def float32_precision(precision: str) -> Iterator[None]:
    """Allow TF32 for "tf32" and forbid any rounding otherwise, whatever the caller has set.

    Only the `fp32_precision` flags are touched, since reading an `allow_tf32` flag raises once a
    caller has set one of those.
    """
    backends: Any = torch.backends
    on_gpu = "tf32" if precision == "tf32" else "ieee"
    wanted = [
        (backends.cudnn.conv, on_gpu),
        (backends.cudnn.rnn, on_gpu),
        (backends.cuda.matmul, on_gpu),
        (backends.mkldnn.conv, "ieee"),
        (backends.mkldnn.matmul, "ieee"),
    ]
    before = [(flag, flag.fp32_precision) for flag, _ in wanted]
    for flag, value in wanted:
        flag.fp32_precision = value
    try:
        yield
    finally:
        for flag, value in before:
            flag.fp32_precision = value
