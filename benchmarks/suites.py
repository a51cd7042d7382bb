"""The comparisons that the command offers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from statistics import median
from typing import Any

from benchmarks.badges import BadgeWorkload
from benchmarks.measuring import (
    checking,
    distance_transforms,
    extraction,
    isolated,
    two_settings,
    validation_and_extraction,
)
from benchmarks.profiling import shares
from benchmarks.references import Floor, craft, dense_baseline, network_floor
from benchmarks.tasks import TaskWorkload
from benchmarks.workload import Workload
from eclad_rapids.options.choices import TASKS

Results = dict[str, Any]

_ROUNDS = {"cpu": 5, "cuda": 1}
_MANY_CONCEPTS, _MANY_CLASSES = 50, 200


def speed(load: Workload, options: dict[str, Any]) -> Results:
    """Time extraction, also with 50 concepts, against the network floor and the dense baseline.

    A shared machine's speed drifts, so the four take turns, and each one's median is given.
    One more run times the tests of the concepts, which the others leave out.
    """
    turns = [
        (
            isolated(extraction, load, options),
            isolated(network_floor, load),
            isolated(extraction, replace(load, concepts=_MANY_CONCEPTS), options),
            isolated(dense_baseline, load),
        )
        for _ in range(_ROUNDS[load.device])
    ]
    runs, floors, runs_with_many, denses = zip(*turns, strict=True)
    default = _against_dense(_against_floor(load, runs, floors), median(denses))
    return default | {
        "concept_tests": concept_tests(load, options),
        f"with_{_MANY_CONCEPTS}_concepts": _against_floor(load, runs_with_many, floors),
    }


def concept_tests(load: Workload, options: dict[str, Any]) -> Results:
    """Time the experiments of `extract`, on a fitted model. A random one gives nothing to pair."""
    case = BadgeWorkload(**asdict(load))
    isolated(BadgeWorkload.prepare, case)
    tested = isolated(extraction, case, options | {"test_concepts": True})
    cost = tested["seconds_in_concept_tests"]
    return {"seconds": cost, "over_the_rest": cost / (tested["seconds"] - cost)}


def _against_floor(load: Workload, runs: Sequence[Results], floors: Sequence[Floor]) -> Results:
    """Return the median run's figures, with its time over the median floor."""
    ours = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
    per_image = ours["seconds"] / load.images
    floor, sustained = map(median, zip(*floors, strict=True))
    return ours | {
        "ms_per_image": 1000 * per_image,
        "floor_ms_per_image": 1000 * floor,
        "sustained_floor_ms_per_image": 1000 * sustained,
        "times_the_floor": per_image / floor,
        "times_the_sustained_floor": per_image / sustained,
        "seconds_by_round": [round(run["seconds"], 2) for run in runs],
        "times_the_floor_by_round": [
            round(run["seconds"] / load.images / floor.quickest, 2)
            for run, floor in zip(runs, floors, strict=True)
        ],
    }


def _against_dense(ours: Results, dense_seconds: float) -> Results:
    dense = 1000 * dense_seconds
    return ours | {"dense_ms_per_image": dense, "speed_over_dense": dense / ours["ms_per_image"]}


def profile(load: Workload, options: dict[str, Any]) -> Results:
    """Measure where an extraction's time goes, and the rate of its convolutions."""
    return isolated(shares, load, options)


def rival(load: Workload, options: dict[str, Any]) -> Results:
    """Time extraction against CRAFT, which needs `pip install craft-xai tensorflow-cpu`."""
    turns = [
        (isolated(craft, load), isolated(extraction, load, options)["seconds"] / load.images)
        for _ in range(_ROUNDS[load.device])
    ]
    theirs, ours = map(median, zip(*turns, strict=True))
    return {
        "ms_per_image": 1000 * ours,
        "craft_ms_per_image": 1000 * theirs,
        "speed_over_craft": theirs / ours,
    }


def shapes(load: Workload, options: dict[str, Any]) -> Results:
    """Run one round of `speed` with more classes, and one with a larger model."""
    cases = {
        "200 classes": replace(load, classes=200, images=max(load.images, 200)),
        "resnet50 at 512 px": replace(load, model="resnet50", size=512, images=load.images // 4),
    }
    results = {}
    for name, case in cases.items():
        run = isolated(extraction, case, options)
        floor = isolated(network_floor, case)
        ours = _against_floor(case, [run], [floor])
        results[name] = _against_dense(ours, isolated(dense_baseline, case))
    return results


def precision(load: Workload, options: dict[str, Any]) -> Results:
    """Compare bf16 with fp32, and on a GPU tf32 too."""
    others = ("tf32", "bf16") if load.device == "cuda" else ("bf16",)
    return {
        other: isolated(two_settings, load, options, "precision", "fp32", other) for other in others
    }


def decoder(load: Workload, options: dict[str, Any]) -> Results:
    """Compare the device's JPEG decoder with the host's."""
    return isolated(two_settings, load, options, "jpeg_decoder", "host", "device")


def distances(load: Workload, _options: dict[str, Any]) -> Results:
    """Compare the device's distance transform with SciPy's."""
    return isolated(distance_transforms, load)


def _compared(field: str, small: Workload, large: Workload, options: dict[str, Any]) -> Results:
    """Compare the time and memory of two workloads that differ in `field`."""
    first, second = (isolated(extraction, load, options) for load in (small, large))
    return {
        f"{getattr(small, field)} {field}": first,
        f"{getattr(large, field)} {field}": second,
        "time_ratio": second["seconds"] / first["seconds"],
        "memory_ratio": second["peak_memory_gb"] / first["peak_memory_gb"],
    }


def classes(load: Workload, options: dict[str, Any]) -> Results:
    """Compare the same images as 25 classes and as 200."""
    load = replace(load, images=max(load.images, 200))
    return _compared("classes", replace(load, classes=25), replace(load, classes=200), options)


def scale(load: Workload, options: dict[str, Any]) -> Results:
    """Compare a run with one on ten times the images.

    Both fill their cache, unless --cache-size says otherwise.
    """
    larger = replace(load, images=10 * load.images)
    return _compared("images", load, larger, {"cache_size": 0.25, **options})


def archives(load: Workload, options: dict[str, Any]) -> Results:
    """Compare shards and Parquet with loose files, and shards with ten times as many.

    The images are read from the disk, as data that is too large for the file cache is.
    """
    options, results = {"method": "evidence", **options}, {}
    for packing in ("files", "shards", "parquet"):
        results[packing] = isolated(
            extraction, replace(load, packing=packing, is_cold=True), options
        )
    larger = replace(load, images=10 * load.images, packing="shards", is_cold=True)
    files, shards, parquet, many = *results.values(), isolated(extraction, larger, options)
    return results | {
        f"{larger.images} in shards": many,
        "shards_time_over_files": shards["seconds"] / files["seconds"],
        "parquet_time_over_files": parquet["seconds"] / files["seconds"],
        "memory_ratio": many["peak_memory_gb"] / shards["peak_memory_gb"],
    }


def evidence(load: Workload, options: dict[str, Any]) -> Results:
    """Time the evidence method against one forward and one backward pass, for 2 and 200 classes.

    Its memory is then compared with that for four times the images.
    """
    options = {"method": "evidence", "n_concepts": None, **options}
    results = {}
    for classes in (2, _MANY_CLASSES):
        case = BadgeWorkload(**asdict(load) | {"classes": classes})
        isolated(BadgeWorkload.prepare, case)
        turns = [
            (isolated(extraction, case, options), isolated(network_floor, case))
            for _ in range(min(3, _ROUNDS[load.device]))
        ]
        results[f"{classes} classes"] = _against_floor(case, *zip(*turns, strict=True))
    larger = isolated(extraction, replace(case, images=4 * case.images), options)
    memory = results[f"{_MANY_CLASSES} classes"]["peak_memory_gb"]
    return results | {"memory_ratio_for_four_times_the_images": larger["peak_memory_gb"] / memory}


def tasks(load: Workload, options: dict[str, Any]) -> Results:
    """Time each task with both methods, against the passes of its own network, for one round."""
    results: Results = {}
    for task in TASKS[1:]:  # `speed` and `evidence` cover classification.
        for method in ("eclad", "evidence"):
            case = TaskWorkload(**asdict(load), task=task, method=method)
            isolated(TaskWorkload.prepare, case)
            run = isolated(extraction, case, case.options | options)
            floor = isolated(network_floor, case)
            results[f"{task}, {method}"] = _against_floor(case, [run], [floor])
    return results


def _further(load: Workload, timed: Callable[[Workload], Results]) -> Results:
    """Time a command on some images and on five times as many, and compare the difference.

    The floor is measured before, between and after, since a shared machine's speed drifts.
    """
    cases = (load, replace(load, images=5 * load.images))
    floors, runs = [isolated(network_floor, load)], []
    for case in cases:
        runs.append(timed(case))
        floors.append(isolated(network_floor, load))
    floor, sustained = map(median, zip(*floors, strict=True))
    each = (runs[1]["seconds"] - runs[0]["seconds"]) / (4 * load.images)
    return {f"{case.images} images": run for case, run in zip(cases, runs, strict=True)} | {
        "ms_per_further_image": 1000 * each,
        "further_images_per_second": 1 / each,
        "floor_ms_per_image": 1000 * floor,
        "further_image_over_the_floor": each / floor,
        "further_image_over_the_sustained_floor": each / sustained,
    }


def check(load: Workload, _options: dict[str, Any]) -> Results:
    """Measure what each further image costs `check`, against one forward and one backward pass."""
    case = BadgeWorkload(**asdict(load))
    isolated(BadgeWorkload.prepare, case)
    return _further(case, partial(isolated, checking))


def further(load: Workload, options: dict[str, Any]) -> Results:
    """Measure what each further image costs ECLAD, against its floor."""
    return _further(load, lambda case: isolated(extraction, case, options))


def validation(load: Workload, options: dict[str, Any]) -> Results:
    """Compare the time of validating with that of extracting, on the same images."""
    return isolated(validation_and_extraction, load, options)


SUITES = {  # each with its default number of images
    "speed": (speed, 400),
    "concept-tests": (concept_tests, 400),
    "profile": (profile, 400),
    "rival": (rival, 400),
    "shapes": (shapes, 100),
    "precision": (precision, 100),
    "decoder": (decoder, 100),
    "classes": (classes, 200),
    "scale": (scale, 400),
    "archives": (archives, 1000),
    "evidence": (evidence, 1000),
    "tasks": (tasks, 400),
    "check": (check, 400),
    "further": (further, 400),
    "validation": (validation, 100),
    "distances": (distances, 100),
}
