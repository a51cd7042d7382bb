"""Set the evidence method beside ECLAD, --focus and LayerCAM, on images with masks.

Each DATA is the name of a synthetic set, `synthetic` for all six, or a folder of class folders with
masks that `eclad validate` would find. A ResNet-18 is trained on all its images for each seed. The
methods then run on every second image. The settings were chosen on the other half.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

import eclad_rapids as eclad
from benchmarks import mask_scores
from benchmarks.layer_cam import layer_cam_scores
from benchmarks.novelty import novelty_rates
from eclad_rapids.cli.flags import class_descriptions
from eclad_rapids.sources.factory import open_source
from eclad_rapids.synthetic.scenes import SCENES

_METHODS: dict[str, dict[str, Any]] = {
    "evidence": {"method": "evidence"},
    "eclad": {"descriptors": "recompute"},
    "focus": {"descriptors": "recompute", "focus": True},
}
_HALVES = {"settings": 0, "report": 1}
_SYNTHETIC_SIZE, _SYNTHETIC_EPOCHS, _SYNTHETIC_PER_CLASS = 112, 10, 100


@dataclass(frozen=True)
class Dataset:
    """A set of images, how to train on it, and the folder that keeps its models."""

    images: Path
    folder: Path
    size: int
    epochs: int | None
    is_synthetic: bool

    @classmethod
    def named(cls, name: str, args: argparse.Namespace) -> "Dataset":
        if name not in SCENES:
            images = Path(name).resolve()
            return cls(images, args.out / images.name, args.size or 224, args.epochs, False)
        size, folder = args.size or _SYNTHETIC_SIZE, args.out / name
        images = eclad.synthesize(name, folder / "data", per_class=_SYNTHETIC_PER_CLASS, size=size)
        return cls(images.resolve(), folder, size, args.epochs or _SYNTHETIC_EPOCHS, True)

    def weights(self, seed: int) -> Path:
        """Return a seed's weights, and train them unless an earlier call has."""
        path = self.folder / f"{self.size}px-{self.epochs or 'auto'}-epochs-{seed}.safetensors"
        if not path.exists():
            options = {"size": self.size, "epochs": self.epochs, "seed": seed}
            options |= {"turns": True, "brightness": 0.3}
            eclad.train("resnet18", self.images, out=path, **options)
        return path

    def half(self, which: int) -> pd.DataFrame:
        """Return a manifest of every second image of each class, from the first or the second."""
        files = open_source(self.images, None)
        table = pd.DataFrame(
            {
                "path": [Path(files.address(i)) for i in range(len(files))],
                "label": [files.class_names[k] for k in files.classes],
            }
        )
        return table[table.groupby("label").cumcount() % 2 == which]


def score_model(dataset: Dataset, seed: int, args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Return each method's scores for one trained model."""
    weights, half, scores = dataset.weights(seed), _HALVES[args.half], {}
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Path(scratch, "half.csv")
        dataset.half(half).to_csv(manifest, index=False)
        for name in args.methods:
            out = Path(scratch, f"{name}.zarr")
            options = {"weights": weights, "out": out, "test_concepts": False, **_METHODS[name]}
            run = eclad.extract(None, manifest, **options)
            truth = mask_scores.Truth.of(run, args.masks, args.unmasked, args.important)
            scores[name] = mask_scores.concept_scores(run, truth)
            if args.causes and name == "evidence":
                audit = eclad.audit(run, seeds=0, ignore_masks=True, describe=args.describe)
                scores["causes"] = mask_scores.cause_scores(audit, truth)
            if dataset.is_synthetic:
                scores[name] |= mask_scores.primitive_scores(run, truth)
            if args.photographs and name != "evidence":
                unseen = dataset.half(1 - half)["path"].tolist()
                scores[name] |= novelty_rates(run, unseen, sorted(args.photographs.glob("*.*")))
        scores["LayerCAM"] = layer_cam_scores(run, truth)
        return {name: {"accuracy": run.accuracy} | row for name, row in scores.items()}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", nargs="+", metavar="DATA")
    parser.add_argument("--out", type=Path, default=Path("stores/quality"), help="keeps the models")
    parser.add_argument("--seeds", type=int, default=3, help="how many models to train")
    parser.add_argument("--size", type=int, help="default: 224, or 112 for a synthetic set")
    parser.add_argument("--epochs", type=int, help="default: as `eclad train`, or 10 if synthetic")
    parser.add_argument("--half", choices=_HALVES, default="report")
    parser.add_argument("--methods", nargs="+", choices=_METHODS, default=list(_METHODS))
    parser.add_argument("--masks", type=Path, help="as for `eclad validate`")
    parser.add_argument("--unmasked", nargs="+", default=[], help="classes that have no masks")
    parser.add_argument("--important", nargs="+", type=int, help="primitives, in label maps")
    parser.add_argument("--causes", action="store_true", help="also score an audit's causes")
    parser.add_argument("--describe", type=class_descriptions, help="as for `eclad check`")
    parser.add_argument("--photographs", type=Path, help="a folder, to test `explain` for novelty")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    names = [each for name in args.data for each in (SCENES if name == "synthetic" else [name])]
    for dataset in (Dataset.named(name, args) for name in names):
        rows = [
            {"method": method, "seed": seed, **scores}
            for seed in range(args.seeds)
            for method, scores in score_model(dataset, seed, args).items()
        ]
        results = pd.DataFrame(rows).set_index(["method", "seed"]).astype(float)
        results.to_csv(dataset.folder / f"{args.half}.csv")
        medians = results.groupby("method", sort=False).median()
        print(f"\n{dataset.folder.name}, medians of {args.seeds} models")
        print(medians.round(3).to_string(na_rep="–"), flush=True)


if __name__ == "__main__":
    main()
