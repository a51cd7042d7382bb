"""How a store's attributes record a run's plan.

A stored run is read as it was written. The current defaults and limits apply to new runs only.
A format version that changes these attributes adds its reader to this file.
"""

from dataclasses import asdict, fields
from typing import Any

from eclad_rapids.models.layers import Layer
from eclad_rapids.options.declaration import NOT_GIVEN, declarations
from eclad_rapids.options.extraction import MethodOptions
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.pipeline.settings import Settings
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.store.group import Store
from eclad_rapids.tasks.classification import CLASSIFIER
from eclad_rapids.tasks.logit_location import LogitLocation
from eclad_rapids.tasks.task import Task, task_named

CLASS_MEANS = "class_means"


def plan_attributes(plan: Plan) -> dict[str, Any]:
    """Return the store attributes that record a plan. `read_plan` reads them back."""
    attributes = asdict(plan)
    attributes["head"] = attributes.pop("logit_location")
    del attributes["task"]["class_means"]  # They are an array of the store.
    return attributes | {"format_version": 2}


def read_plan(store: Store) -> Plan:
    attributes = store.attributes
    with store.parsing_attributes():
        return Plan(
            settings=_read_settings(attributes["settings"]),
            preprocessing=Preprocessing.from_json(attributes["preprocessing"]),
            layers=tuple(Layer(**layer) for layer in attributes["layers"]),
            class_names=tuple(attributes["class_names"]),
            class_outputs=tuple(attributes["class_outputs"]),
            n_images=attributes["n_images"],
            dtype=attributes["dtype"],
            scoring=attributes["scoring"],
            block_size=attributes["block_size"],
            centres=attributes["centres"] and tuple(map(tuple, attributes["centres"])),
            logit_location=LogitLocation.from_json(attributes.get("head", {})),
            task=_read_task(store) if attributes["format_version"] > 1 else CLASSIFIER,
        )


def _read_task(store: Store) -> Task:
    stored = store.attributes["task"].items()
    values: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in stored}
    kind = task_named(values["name"])
    # An unfinished run may not have got as far as writing an embedding's means.
    is_written = store.complete or (
        CLASS_MEANS in store and store.is_intact(CLASS_MEANS, slice(None))
    )
    has_means = kind.gives == "features" and is_written
    return kind(**values, class_means=store.read(CLASS_MEANS) if has_means else None)


def _read_settings(stored: dict[str, Any]) -> Settings:
    """Read the settings. An option that is newer than the store gets its `before` value."""
    for name, declared in declarations(MethodOptions).items():
        if name not in stored and declared.option.before is not NOT_GIVEN:
            stored = stored | {name: declared.option.before}
    return Settings(**{field.name: stored[field.name] for field in fields(Settings)})
