"""A run's settings: the options that decide its result, and which of them its method reads."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from eclad_rapids.errors import InputError
from eclad_rapids.options.choices import METHODS
from eclad_rapids.options.declaration import declarations, flag, warn_if_given
from eclad_rapids.options.extraction import MethodOptions, RunOptions
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.tasks.logit_location import CLASSES
from eclad_rapids.tasks.task import Task


@dataclass(frozen=True, kw_only=True)
class Settings(MethodOptions):
    """Holds the options that a run was made with.

    A store's `precision` is the one that ran, and never `auto`.
    """

    n_concepts: int  # 0 if the method chooses the number


def unused_options(settings: Settings) -> dict[str, str]:
    """Map each option that has no effect under these settings to the flag that disables it."""
    traits = traits_of(settings.method)
    of_any_method = (name for method in METHODS for name in traits_of(method).options)
    unused = {n: f"--method {settings.method}" for n in of_any_method if n not in traits.options}
    for switch, names in traits.unused_with.items():
        if getattr(settings, switch):
            unused |= dict.fromkeys(names, flag(switch))
    return unused


def settings_in_use(settings: Settings) -> dict[str, Any]:
    """Return the settings that the method reads, by name."""
    unused = unused_options(settings)
    values = {"method": settings.method, "n_concepts": settings.n_concepts} | asdict(settings)
    values["n_concepts"] = settings.n_concepts or "auto"
    return {name: value for name, value in values.items() if name not in unused}


def require_task(settings: Settings, task: Task) -> None:
    """Refuse a method or an option that does not apply to a task."""
    if not (task.has_accuracy or traits_of(settings.method).takes_any_task):
        raise InputError(
            f"--method {settings.method} needs a classifier and labelled images, and does not "
            f"apply to {task.title}. Choose --method eclad or evidence."
        )
    if settings.precision == "bf16" and task.gives == "values":
        raise InputError(
            "--precision bf16 keeps only two or three digits of a regressor's output. Drop it."
        )
    if settings.target != "logit" and task.form != CLASSES:
        raise InputError(f"--target {settings.target} does not apply to {task.title}. Drop it.")


def settings_for(options: RunOptions) -> Settings:
    """Return a new run's settings, and refuse an option that its method would not read.

    An option that merely makes no difference here, such as `--cache-size`, draws a warning.
    """
    traits = traits_of(options.method)
    values = {name: getattr(options, name) for name in declarations(MethodOptions)}
    values["n_concepts"] = options.n_concepts or traits.default_concepts
    # NumPy's numbers cannot be written as JSON.
    settings = Settings(
        **{
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in values.items()
        }
    )
    if settings.align_corners and settings.upsample == "nearest":
        raise InputError(
            "--align-corners has no meaning with --upsample nearest. Drop one of the two."
        )
    if settings.precision == "bf16" and not traits.supports_bf16:
        raise InputError(
            f"--precision bf16 is not available for --method {settings.method}. Drop it."
        )
    for name, reason in unused_options(settings).items():
        if values[name] != declarations(MethodOptions)[name].default:
            raise InputError(f"{flag(name)} has no effect on {reason}. Drop it.")
    if not traits.uses_lads:
        warn_if_given(options, "cache_size", f"on --method {settings.method}")
    if settings.clusterer == "minibatch":
        warn_if_given(options, "max_passes", "with --clusterer minibatch")
    return settings
