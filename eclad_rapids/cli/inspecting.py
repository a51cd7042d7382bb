"""Commands that look at a run, a model or the installation."""

from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import eclad_rapids as eclad
from eclad_rapids._progress import log
from eclad_rapids.cli import options
from eclad_rapids.cli.describing import describe_consistency, describe_fairness, describe_run, table
from eclad_rapids.cli.running import Outcome, numbers


def report(
    run: options.RunPath,
    out: Annotated[Path | None, Option(help="The HTML file. Default: beside the store.")] = None,
    overwrite: options.Overwrite = False,
) -> Outcome:
    """Write a run's report, as one offline HTML file."""
    path = eclad.write_report(run, out, overwrite=overwrite).absolute()
    return Outcome({"report": str(path)}, f"Report: {path}")


def info(
    run: options.RunPath,
    verify: Annotated[bool, Option("--verify", help="Also test every chunk's checksum.")] = False,
) -> Outcome:
    """Print a store's results and settings."""
    from eclad_rapids.store.group import CONCEPTS, Store

    kinds: dict[str, tuple[str, Callable[[Any], Outcome]]] = {
        CONCEPTS: ("Run", describe_run),
        "consistency": ("Consistency", describe_consistency),
        "fairness": ("Fairness", describe_fairness),
    }
    name, describe = kinds.get(Store(run).kind, kinds[CONCEPTS])
    opened = getattr(eclad, name)(run)
    opened._store.verify(checksums=verify)
    for caution in opened.warnings:
        log.warning("%s", caution)
    outcome, attributes = describe(opened), opened.attributes
    for fallback in attributes.get("fallbacks", []):
        log.warning("%s", fallback["message"])
    seconds = {f"seconds in {stage}": time for stage, time in attributes["seconds"].items()}
    facts = table((getattr(opened, "settings", attributes["settings"]) | seconds).items())
    return Outcome(outcome.document, f"{outcome.text}\n\n{facts}")


def layers(
    model: options.Model = None, weights: options.Weights = None, size: options.Size = None
) -> Outcome:
    """List the layers that --layers takes, and mark those used by default."""
    from eclad_rapids.metrics.subject import trace_subject
    from eclad_rapids.models import loading
    from eclad_rapids.models.behaviour import layers_in_frame
    from eclad_rapids.models.building import build_model
    from eclad_rapids.models.choosing import choose_layers

    if model is not None and weights is None:
        module = build_model(model, pretrained=False)  # Shapes need no download.
        module.eval()
    else:
        module = loading.load_model(model, weights)
    preprocessing = loading.preprocessing_of(module).overridden(numbers("--size", size, int))
    found = layers_in_frame(trace_subject(module, preprocessing))
    chosen = choose_layers(module, found)
    rows = [
        (
            layer.name,
            f"{layer.height} × {layer.width}",
            layer.channels,
            "default" * (layer in chosen),
        )
        for layer in found
    ]
    return Outcome(
        {"layers": [asdict(layer) | {"default": layer in chosen} for layer in found]},
        table([("layer", "grid", "channels", ""), *rows]),
    )


def doctor() -> Outcome:
    """Say what is installed, what will be used, and how to get what is missing."""
    from eclad_rapids.methods.diagnosis import diagnose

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
    return Outcome(asdict(found), text, failed=not found.healthy)
