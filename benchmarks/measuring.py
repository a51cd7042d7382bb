"""Timing one extraction, in a process of its own so that its peak memory is its own."""

import logging
import multiprocessing
import re
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.optimize import linear_sum_assignment

import eclad_rapids as eclad
from benchmarks.references import seconds
from benchmarks.workload import Workload
from eclad_rapids.backend.device import open_device


def isolated(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a new process, and return its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def peak_gigabytes() -> float:
    kilobytes = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return int(kilobytes) * 1024 / 1e9


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Hide the warnings about the result, which random weights cause.

    Other warnings are kept, since they may say that a slow path ran.
    """
    return record.funcName not in ("log_warnings", "_warn_of_unconfirmed")


def warm_up(load: Workload) -> Workload:
    """Return a small workload to run first, and hide the warnings that random weights cause.

    That run pays for the start-up: imports, and on a GPU the compiling of kernels.
    """
    logging.getLogger("eclad_rapids").addFilter(_is_worth_showing)
    images = 512 if load.device == "cuda" else 16
    return replace(load, images=min(load.images, max(images, load.classes)))


def timed_extract(load: Workload, options: dict[str, Any]) -> tuple[float, eclad.Run]:
    """Time a whole call of `extract`, from listing the files to the finished store."""
    model = load.network()
    data = load.data()
    out = load.scratch / "run.zarr"
    shutil.rmtree(out, ignore_errors=True)
    options = {"size": load.size, "n_concepts": load.concepts, "device": load.device, **options}
    options.setdefault("test_concepts", False)  # `speed` gives that cost on its own.
    taken = seconds(lambda: eclad.extract(model, data, out=out, workers=0, **options), load.device)
    return taken, eclad.open_run(out)


def extraction(load: Workload, options: dict[str, Any]) -> dict[str, Any]:
    """Measure one extraction's time, memory and disk, after a warm-up."""
    timed_extract(warm_up(load), options)
    taken, run = timed_extract(load, options)
    attributes = run.attributes
    result = {
        "seconds": taken,
        "images_per_second": load.images / taken,
        **{f"seconds_in_{stage}": time for stage, time in attributes["seconds"].items()},
        "scoring": attributes["scoring"],
        "precision": attributes["settings"]["precision"],
        "fallbacks": len(run.fallbacks),
        "stored_gb": sum(p.stat().st_size for p in run.path.rglob("*") if p.is_file()) / 1e9,
        "peak_memory_gb": peak_gigabytes(),
    }
    if tests := attributes["concept_tests"]:
        result["seconds_in_concept_tests"] = tests["seconds"]["concepts"]
    if run.settings["method"] == "evidence":
        if run.task == "classification":
            result["accuracy"] = run.accuracy
        result["classes_with_concepts"] = run.concepts["evidence_for"].nunique()
    else:
        result["passes"] = len(attributes["clustering"]["labels_moved"]) + 1
    if load.device == "cuda":
        result["peak_gpu_memory_gb"] = torch.cuda.max_memory_allocated() / 1e9
    return result


def validation_and_extraction(load: Workload, options: dict[str, Any]) -> dict[str, Any]:
    """Time an extraction and the validation of its run, after a warm-up."""

    def both(load: Workload) -> dict[str, Any]:
        extracting, run = timed_extract(load, options)
        masks = load.masks()
        validating = seconds(
            lambda: eclad.validate(run, masks, important=[1, 2], device=load.device, workers=0),
            load.device,
        )
        attributes = eclad.open_run(run.path).attributes
        return {
            "distance_transform": attributes["validation"]["distance_transform"],
            "seconds_extracting": extracting,
            "seconds_validating": validating,
            "validating_over_extracting": validating / extracting,
        }

    both(warm_up(load))
    return both(load)


def checking(load: Workload) -> dict[str, Any]:
    """Time `check` with its report, after a warm-up."""

    def timed(load: Workload) -> dict[str, Any]:
        model, data, out = load.network(), load.folder(), load.scratch / "check.zarr"
        shutil.rmtree(out, ignore_errors=True)
        chosen = {"out": out, "size": load.size, "device": load.device, "workers": 0}
        chosen["references"] = "none"  # They see a bounded sample, which `reference_cost` times.
        taken = seconds(
            lambda: eclad.write_report(eclad.check(model, data, **chosen).run), load.device
        )
        audit = eclad.read_audit(out)
        attributes = audit.run.attributes
        stages = attributes["seconds"] | attributes["audit"]["seconds"]
        return {
            "seconds": taken,
            **{f"seconds_in_{stage}": time for stage, time in stages.items()},
            "concepts": len(audit.concepts),
            "pairs": len(audit.trials),
            "peak_memory_gb": peak_gigabytes(),
        }

    timed(warm_up(load))
    return timed(load)


def two_settings(
    load: Workload, options: dict[str, Any], option: str, default: str, other: str
) -> dict[str, Any]:
    """Measure what the `other` value of an option does to the time and to the results."""
    times, labels, importances = [], [], []
    for value in (default, other):
        timed_extract(warm_up(load), options | {option: value})
        taken, run = timed_extract(load, options | {option: value})
        times.append(taken)
        labels.append(run.read("labels").ravel().astype(int))
        importances.append(np.abs(run.read("relative_importance")))
    # Rounding may change the seeding's draws, and with them the concepts' numbers.
    shared = np.bincount(labels[0] * load.concepts + labels[1], minlength=load.concepts**2)
    shared = shared.reshape(load.concepts, -1)
    first, second = linear_sum_assignment(shared, maximize=True)
    return {
        f"{other}_time_over_{default}": times[1] / times[0],
        "percent_of_labels_equal": 100 * shared[first, second].sum() / shared.sum(),
        "largest_change_in_ri": np.abs(importances[0][first] - importances[1][second]).max(),
    }


def distance_transforms(load: Workload) -> dict[str, Any]:
    """Time the device's distance transform against SciPy's, on up to 1,000 masks."""
    files = sorted(load.masks().rglob("*.png"))[:1000]
    masks = np.stack([np.asarray(Image.open(file)) for file in files])
    masks = masks == masks[:, :1, :1]
    with closing(open_device(load.device)) as device, device.computing():
        on_device = device.from_host(masks)
        device.distances_to(on_device)
        ours = seconds(lambda: device.distances_to(on_device), load.device)
    scipy = seconds(lambda: [distance_transform_edt(~mask) for mask in masks], "cpu")
    return {"library": device.distance_library, "speed_over_scipy": scipy / ours}
