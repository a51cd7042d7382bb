"""Measure speed and memory as ratios within one run. Use an idle Linux machine."""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from dask.system import CPU_COUNT

from benchmarks.measuring import (
    both_precisions,
    distance_transforms,
    extraction,
    isolated,
    validation_and_extraction,
)
from benchmarks.references import craft, dense_baseline, network_floor
from benchmarks.workload import LAYERS, Workload

Results = dict[str, Any]

_ROUNDS = {"cpu": 3, "cuda": 1}


def speed(load: Workload, options: dict[str, Any], rounds: int | None = None) -> Results:
    """Extraction beside the network floor and the dense baseline.

    A shared machine's speed drifts, so the three take turns, and each one's median is given.
    """
    turns = [
        (
            isolated(extraction, load, options),
            isolated(network_floor, load),
            isolated(dense_baseline, load),
        )
        for _ in range(rounds or _ROUNDS[load.device])
    ]
    runs, floors, denses = zip(*turns, strict=True)
    ours = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
    per_image, floor, dense = ours["seconds"] / load.images, median(floors), median(denses)
    return ours | {
        "ms_per_image": 1000 * per_image,
        "floor_ms_per_image": 1000 * floor,
        "dense_ms_per_image": 1000 * dense,
        "times_the_floor": per_image / floor,
        "speed_over_dense": dense / per_image,
        "seconds_by_round": [round(run["seconds"], 2) for run in runs],
    }


def rival(load: Workload, options: dict[str, Any]) -> Results:
    """Extraction beside CRAFT, which needs `pip install craft-xai tensorflow-cpu`."""
    theirs = isolated(craft, load)
    ours = isolated(extraction, load, options)["seconds"] / load.images
    return {
        "ms_per_image": 1000 * ours,
        "craft_ms_per_image": 1000 * theirs,
        "speed_over_craft": theirs / ours,
    }


def shapes(load: Workload, options: dict[str, Any]) -> Results:
    """`speed` once each for more concepts, more classes and a larger model."""
    cases = {
        "50 concepts": replace(load, concepts=50),
        "200 classes": replace(load, classes=200, images=max(load.images, 200)),
        "resnet50 at 512 px": replace(load, model="resnet50", size=512, images=load.images // 4),
    }
    return {name: speed(case, options, rounds=1) for name, case in cases.items()}


def precision(load: Workload, options: dict[str, Any]) -> Results:
    """bf16 beside fp32."""
    return isolated(both_precisions, load, options)


def distances(load: Workload, _options: dict[str, Any]) -> Results:
    """The device's distance transform beside SciPy's."""
    return isolated(distance_transforms, load)


def _compared(field: str, small: Workload, large: Workload, options: dict[str, Any]) -> Results:
    first, second = (isolated(extraction, load, options) for load in (small, large))
    return {
        f"{getattr(small, field)} {field}": first,
        f"{getattr(large, field)} {field}": second,
        "time_ratio": second["seconds"] / first["seconds"],
        "memory_ratio": second["peak_memory_gb"] / first["peak_memory_gb"],
    }


def classes(load: Workload, options: dict[str, Any]) -> Results:
    """The same images as 25 classes and as 200."""
    load = replace(load, images=max(load.images, 200))
    return _compared("classes", replace(load, classes=25), replace(load, classes=200), options)


def scale(load: Workload, options: dict[str, Any]) -> Results:
    """Ten times the images, with a cache that both runs fill unless --cache-size says otherwise."""
    larger = replace(load, images=10 * load.images)
    return _compared("images", load, larger, {"cache_size": 0.25, **options})


def validation(load: Workload, options: dict[str, Any]) -> Results:
    """Validating beside extracting, on the same images."""
    return isolated(validation_and_extraction, load, options)


SUITES = {  # each with its usual number of images
    "speed": (speed, 400),
    "rival": (rival, 400),
    "shapes": (shapes, 100),
    "precision": (precision, 100),
    "classes": (classes, 200),
    "scale": (scale, 400),
    "validation": (validation, 100),
    "distances": (distances, 100),
}


def show(results: Results, indent: str = "") -> None:
    for name, value in results.items():
        title = indent + name.replace("_", " ")
        if isinstance(value, dict):
            print(title)
            show(value, indent + "  ")
        else:
            print(f"{title:<34}{value:.2f}" if isinstance(value, float) else f"{title:<34}{value}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--images", type=int, help="default: 100 to 400, by suite")
    parser.add_argument("--model", choices=LAYERS, default="resnet18")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--n-concepts", type=int, default=10)
    parser.add_argument("--descriptors", choices=["store", "recompute"])
    parser.add_argument("--cache-size", type=float)
    parser.add_argument(
        "--scratch", type=Path, help="where images and stores go for the time being"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    chosen = {"descriptors": args.descriptors, "cache_size": args.cache_size}
    options = {name: value for name, value in chosen.items() if value is not None}
    gpu = f"{torch.cuda.get_device_name()}, " if args.device == "cuda" else ""
    results: Results = {"hardware": f"{gpu}{CPU_COUNT} CPU cores, torch {torch.__version__}"}
    show(results)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        for name in args.suites:
            suite, usual_images = SUITES[name]
            images = args.images or usual_images
            load = Workload(
                Path(scratch), args.device, images, args.model, args.size, concepts=args.n_concepts
            )
            results[name] = suite(load, options)
            show({name: results[name]})
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
