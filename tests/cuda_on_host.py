"""The CUDA kernels' own source, compiled for this CPU and run one thread after another."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from eclad_rapids.backend.device import Device

_PRELUDE = """
#define __global__
struct Axis { unsigned x; };
static thread_local Axis blockIdx, threadIdx;
static const Axis gridDim = {2}, blockDim = {3};
extern "C" void become(unsigned block, unsigned own) { blockIdx.x = block; threadIdx.x = own; }
"""


@cache
def compile_for_host(source):
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "kernels.so"))
        command = ["g++", "-x", "c++", "-O1", "-shared", "-fPIC", "-o", path, "-"]
        subprocess.run(command, input=_PRELUDE + source, text=True, check=True)
        library = ctypes.CDLL(path)

    def launch(name, _threads, arguments):
        values = [
            ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else ctypes.c_longlong(a)
            for a in arguments
        ]
        for block, thread in np.ndindex(2, 3):
            library.become(block, thread)
            getattr(library, name)(*values)

    return launch


class HostCudaDevice(Device):
    kind = "cuda on the host"
    compiler = staticmethod(compile_for_host)
