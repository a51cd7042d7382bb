"""Audit two models: one trained on the AB set as it is drawn, and one with a tag in class A.

The tag gives the class away, so the second model need not look at the letters.
"""

import argparse
import shutil
from pathlib import Path

import pandas as pd
from PIL import Image

import eclad_rapids as eclad

_SIZE, _TAG_SIDE = 112, 14


def draw_data(folder: Path, *, tagged: bool) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    data = eclad.synthesize("AB", folder, per_class=100, size=_SIZE)
    if tagged:
        for path in (data / "A").iterdir():
            picture = Image.open(path)
            picture.paste("blue", (0, 0, _TAG_SIDE, _TAG_SIDE))
            picture.save(path)
    return data


def train_and_audit(data: Path, store: Path) -> dict[str, object]:
    weights = store.with_suffix(".safetensors")
    eclad.train(
        "resnet18", data, out=weights, from_scratch=True, size=_SIZE, epochs=12, overwrite=True
    )
    run = eclad.extract(None, data, weights=weights, out=store, overwrite=True)
    audit = eclad.audit(run, max_per_class=40, fail_above=0.5)
    eclad.write_report(run)
    top, strongest = audit.concepts.iloc[0], audit.shortcuts["strength"].idxmax()
    return {
        "accuracy": run.accuracy,
        "class with the strongest evidence": strongest,
        "share of it outside": audit.shortcuts.loc[strongest, "evidence_outside"],
        "fails": audit.failed,
        "removing the top concept": top["removal"],
        "removing at random": top["random_removal"],
        "verdict": audit.verdict,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shortcut", description=__doc__)
    parser.parse_args()
    out, results = Path("stores/shortcut"), {}
    for name in ("clean", "tagged"):
        data = draw_data(out / name, tagged=name == "tagged")
        results[name] = train_and_audit(data, out / f"{name}.zarr")
    print(pd.DataFrame(results).to_string())
    print(f"The reports are in {out}.")


if __name__ == "__main__":
    main()
