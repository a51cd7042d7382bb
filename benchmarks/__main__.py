"""Measure speed and memory as ratios within one run. Use an idle Linux machine."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from dask.system import CPU_COUNT

from benchmarks.suites import SUITES, Results
from benchmarks.workload import LAYERS, Workload


def show(results: Results, indent: str = "") -> None:
    """Print nested results as an indented list."""
    for name, value in results.items():
        title = indent + name.replace("_", " ")
        if isinstance(value, dict):
            print(title)
            show(value, indent + "  ")
        else:
            print(f"{title:<39}", f"{value:.2f}" if isinstance(value, float) else value, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--images", type=int, help="default: 100 to 1,000, by suite")
    parser.add_argument("--model", choices=LAYERS, default="resnet18")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--n-concepts", type=int, default=10)
    parser.add_argument("--descriptors", choices=["store", "recompute"])
    parser.add_argument("--jpeg-decoder", choices=["host", "device"])
    parser.add_argument("--cache-size", type=float)
    parser.add_argument(
        "--scratch", type=Path, help="where images and stores go for the time being"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    args = parser.parse_args()
    chosen = {name: getattr(args, name) for name in ("descriptors", "jpeg_decoder", "cache_size")}
    options = {name: value for name, value in chosen.items() if value is not None}
    gpu = f"{torch.cuda.get_device_name()}, " if args.device == "cuda" else ""
    results: Results = {"hardware": f"{gpu}{CPU_COUNT} CPU cores, torch {torch.__version__}"}
    show(results)
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        for name in args.suites:
            suite, default_images = SUITES[name]
            images = args.images or default_images
            load = Workload(
                Path(scratch), args.device, images, args.model, args.size, concepts=args.n_concepts
            )
            results[name] = suite(load, options)
            show({name: results[name]})
            if args.json:  # After each suite, so that a job's time limit loses only the last.
                args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
