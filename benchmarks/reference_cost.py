"""Time `eclad check` with the reference networks and without, on a folder of class folders."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import eclad_rapids as eclad
from benchmarks.measuring import isolated, peak_gigabytes
from benchmarks.references import seconds


def measure(data: Path, model: str, references: str, device: str, out: Path) -> dict[str, Any]:
    """Time one check with its report, from loading the networks on."""
    options = {"out": out / f"{references}.zarr", "references": references, "device": device}
    taken = seconds(lambda: eclad.write_report(eclad.check(model, data, **options).run), device)
    return {"seconds": taken, "peak GB": peak_gigabytes()}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.reference_cost", description=__doc__
    )
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--out", type=Path, help="keeps the stores; it must not hold them yet")
    args = parser.parse_args()
    eclad.download()
    with tempfile.TemporaryDirectory() as scratch:
        without, with_them = (
            isolated(measure, args.data, args.model, choice, args.device, args.out or Path(scratch))
            for choice in ("none", "auto")
        )
    for title, found in (("Without", without), ("With", with_them)):
        print(f"{title}: {found['seconds']:.0f} s, {found['peak GB']:.2f} GB")
    print(f"Ratio: {with_them['seconds'] / without['seconds']:.2f}")


if __name__ == "__main__":
    main()
