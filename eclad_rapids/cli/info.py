"""`eclad info`."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

import eclad_rapids as eclad
from eclad_rapids._progress import log
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import StorePath
from eclad_rapids.cli.output import describe_consistency, describe_fairness, describe_run, table


def info(
    run: StorePath,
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
    Store(run).verify(checksums=verify)
    for caution in opened.warnings:
        log.warning("%s", caution)
    outcome, attributes = describe(opened), opened.attributes
    for fallback in attributes.get("fallbacks", []):
        log.warning("%s", fallback["message"])
    seconds = {f"seconds in {stage}": time for stage, time in attributes["seconds"].items()}
    facts = table((getattr(opened, "settings", attributes["settings"]) | seconds).items())
    return Outcome(outcome.document, f"{outcome.text}\n\n{facts}")
