"""The commands that try and complete an installation: `demo`, `doctor` and `download`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import eclad_rapids as eclad
from eclad_rapids.cli.checks import describe_audit
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import table
from eclad_rapids.cli.runs import describe_run
from eclad_rapids.options.shared import DeviceOptions

_CLEAN: dict[str, Any] = {"size": 128, "epochs": 12, "turns": True, "brightness": 0.3}
_TAGGED: dict[str, Any] = {"size": 96, "epochs": 4, "brightness": 0.3}  # It learns quickly.


@with_flags(DeviceOptions)
def demo(
    arguments: Arguments,
    out: Annotated[Path, Option(help="The folder to write to.")] = Path("stores/demo"),
) -> Outcome:
    """Train two small models, show one's concepts, and catch the other's shortcut. No download."""
    from eclad_rapids.synthetic.tags import copy_with_tag

    device = arguments["device"]
    data = eclad.synthesize("AB", out / "data", per_class=80, size=_CLEAN["size"])
    weights = _trained(data, out / "weights.safetensors", device=device, **_CLEAN)
    run = eclad.extract(
        None, data, weights=weights, out=out / "demo.zarr", device=device, workers=0
    )
    concepts = describe_run(run, eclad.write_report(run))

    tagged = copy_with_tag(data, "A", out / "tagged")
    weights = _trained(tagged, out / "tagged.safetensors", device=device, **_TAGGED)
    options = {"device": device, "workers": 0, "references": "none"}
    result = eclad.check(None, tagged, weights=weights, out=out / "tagged.zarr", **options)
    checked = describe_audit(result, eclad.write_report(result.run), only_alarms=True)
    text = (
        f"The concepts of a model that tells the letters A and B apart:\n{concepts.text}\n\n"
        "`eclad check` on a second model, for which every A had a tag in its corner:\n"
        f"{checked.text}"
    )
    return Outcome(concepts.document | {"check": checked.document}, text)


def _trained(data: Path, weights: Path, **options: Any) -> Path:
    """Train a model, unless an earlier call has."""
    if not weights.exists():
        eclad.train("resnet18", data, out=weights, from_scratch=True, **options)
    return weights


def doctor() -> Outcome:
    """Say what is installed, what will be used, and how to get what is missing."""
    from eclad_rapids.doctor import diagnose

    found = diagnose()
    packages = ((name, version or "not installed") for name, version in found.packages.items())
    sections = {
        "Installed": table(packages),
        "Will be used": table(found.will_use.items()),
        "GPU against CPU": found.self_test,
        "To do": "\n".join(found.advice) or "Nothing.",
    }
    text = "\n\n".join(
        f"{title}\n  " + body.replace("\n", "\n  ") for title, body in sections.items()
    )
    return Outcome(asdict(found), text, is_broken=not found.healthy)


def download(
    out: Annotated[
        Path | None, Option(help="Also copy them into this folder, for a node without internet.")
    ] = None,
) -> Outcome:
    """Download the reference networks, with which `check` finds and names things."""
    folders = list(map(str, eclad.download(out)))
    lines = ["The reference networks are in:", *(f"  {each}" for each in folders)]
    if out is not None:
        lines.append(f"To use them, add --references {shlex.quote(str(out.absolute()))}")
    return Outcome({"folders": folders}, "\n".join(lines))
