"""Work for the stand-in GPU. It needs a process of its own, so tests import this only there."""

import math
from unittest.mock import patch

import torch
from torch import nn

import eclad_rapids as eclad
from eclad_rapids.pipeline import budget
from tests.scenes import OPTIONS, Learner, Reader
from tests.stand_in_gpu import DEVICE, counting, eclad_on_stand_in

ON_GPU = OPTIONS | {"device": "cuda", "precision": "fp32"}


def rules():
    """Return what the device refuses, and its counts after one upload, download and question."""
    host, refused = torch.arange(6.0), []
    with counting() as counts:
        here = host.to(DEVICE, non_blocking=True)
        assert here.cpu().equal(host) and bool(here[1])
    for name, work in {"mixing": lambda: here + host, "numpy": here.numpy}.items():
        try:
            work()
        except (RuntimeError, TypeError):
            refused.append(name)
    return refused, counts.totals()


def check(what, data, out, **options):
    with eclad_on_stand_in():
        eclad.check(Reader(what), data, out=out, **ON_GPU | options)


def check_and_search(data, out, references, **options):
    """Return the image that some words fit best."""
    with eclad_on_stand_in():
        run = eclad.check(
            Reader("blue"), data, out=out, references=references, **ON_GPU | options
        ).run
        found = run.find(text="a ball", references=references, device="cuda", workers=0)
    return found["name"].iloc[0]


def traffic(command, data, out, **options):
    """Return the bytes up and down, the waits, and the blocks of a command, in small blocks."""
    with eclad_on_stand_in() as counts, patch.dict(budget._SIZES, cuda=budget._SIZES["cpu"]):
        getattr(eclad, command)(Reader("blue"), data, out=out, **ON_GPU | options)
    attributes = eclad.open_run(out).attributes
    # The number of k-means steps depends on the sample, which is bounded. The model's own
    # waits are no part of the pipeline.
    others = ("clustering/", "tests/")
    waits = sum(n for place, n in counts.syncs.items() if not place.startswith(others))
    return *counts.totals()[:2], waits, math.ceil(attributes["n_images"] / attributes["block_size"])


class _Tables:
    """A helper that is no module, and fills its cache on the first call."""

    def __init__(self):
        self.by_size = {}

    def slope(self, x):
        size = x.shape[-1]
        return self.by_size.setdefault(size, (torch.linspace(0, 1, size, device=x.device),))[0]


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.reader, self.tables, self.offset = Reader("red"), _Tables(), None

    def forward(self, x):
        if self.offset is None:
            self.offset = x.new_zeros(x.shape[1:])
        return self.reader(x + self.offset + 0.01 * self.tables.slope(x))


def extract_with_caches(data, out):
    layers = [f"reader.{name}" for name in OPTIONS["layers"]]
    with eclad_on_stand_in():
        run = eclad.extract(
            Caching(), data, out=out, **ON_GPU | {"layers": layers, "n_concepts": 3}
        )
    return run.accuracy, run.settings["descriptors"]


def repair(run, out, **options):
    with eclad_on_stand_in():
        result = eclad.repair(run, model=Learner(), out=out, device="cuda", workers=0, **options)
    return result.weights, result.method
