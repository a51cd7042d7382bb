"""The CUDA kernels' own source, compiled for this CPU and run one thread after another."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from eclad_rapids.backend.device import Device

# A warp's threads run from its last to its first. What a thread would get from a later one by
# shuffling down is therefore already in that one's log.
_PRELUDE = """
#include <vector>
#define __global__
struct Axis { unsigned x; };
static thread_local Axis blockIdx, threadIdx;
static const Axis gridDim = {2}, blockDim = {32};
static thread_local std::vector<double> offered[32];

extern "C" void become(unsigned block, unsigned own) {
    blockIdx.x = block;
    threadIdx.x = own;
    offered[own].clear();
}

template <typename T> T __shfl_down_sync(unsigned, T value, unsigned step) {
    const unsigned lane = threadIdx.x, turn = offered[lane].size();
    offered[lane].push_back(value);
    return lane + step < 32 ? offered[lane + step].at(turn) : value;
}
"""


@cache
def compile_for_host(source):
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder, "kernels.so"))
        command = ["g++", "-x", "c++", "-O1", "-shared", "-fPIC", "-o", path, "-"]
        subprocess.run(command, input=_PRELUDE + source, text=True, check=True)
        library = ctypes.CDLL(path)

    def launch(name, threads, arguments):
        assert threads == arguments[0]
        values = [
            ctypes.c_void_p(a.ctypes.data) if isinstance(a, np.ndarray) else ctypes.c_longlong(a)
            for a in arguments
        ]
        for block, thread in np.ndindex(2, 32):
            library.become(block, 31 - thread)
            getattr(library, name)(*values)

    return launch


class HostCudaDevice(Device):
    kind = "cuda on the host"
    compiler = staticmethod(compile_for_host)
