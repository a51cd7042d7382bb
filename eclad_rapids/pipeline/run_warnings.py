"""Reasons to doubt a finished run. They are logged, stored, and put at the top of the report."""

from eclad_rapids.images.selection import skipped_warnings
from eclad_rapids.models.behaviour import coverage_warnings
from eclad_rapids.pipeline.inputs import Inputs
from eclad_rapids.pipeline.plan import Plan
from eclad_rapids.store.group import Store

_TWELVE_BIT_WHITE = 16  # the level, out of 255, of 12-bit white that is read as 16-bit data


def run_warnings(store: Store, plan: Plan, inputs: Inputs) -> list[str]:
    """Collect the warnings about a run's inputs and concepts, once those are in the store."""
    found = list(inputs.warnings)
    found += coverage_warnings(inputs.trace, plan.layers)
    importance = store.read("relative_importance")
    if not len(importance):
        found.append(
            "No concept was found. The model may be untrained, or may go by something that is "
            "spread over the whole image, which --method eclad can show."
        )
    elif not importance.any() and plan.task.has_answers:
        found.append("No concept has any effect on the output. Check the model and --layers.")
    if store.read("examples/pixels").max() <= _TWELVE_BIT_WHITE:
        found.append(
            "The images are nearly black. For 12-bit data in 16-bit files, add "
            "--intensity-range 0,4095, unless the model was trained on them like this."
        )
    return found + skipped_warnings(inputs.skipped)
