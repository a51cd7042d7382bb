"""`eclad demo`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import describe_run
from eclad_rapids.options.shared import DeviceOptions


@with_flags(DeviceOptions)
def demo(
    arguments: Arguments,
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("stores/demo"),
) -> Outcome:
    """Draw a small dataset, train a model on it, and report its concepts. Needs no download."""
    device = arguments["device"]
    data = eclad.synthesize("AB", out / "data", per_class=80, size=128)
    weights = out / "weights.safetensors"
    if not weights.exists():
        eclad.train(
            "resnet18", data, out=weights, from_scratch=True, size=128, epochs=12, device=device
        )
    run = eclad.extract(
        None, data, weights=weights, out=out / "demo.zarr", device=device, workers=0
    )
    return describe_run(run, eclad.write_report(run))
