"""Whether the model goes by the overall level of light, its slope or its curvature."""

from eclad_rapids.checks.aspect import aspect_check

CHECK = aspect_check(
    "lighting",
    revision=1,
    name="the overall lighting",
    suspicion="That usually comes from the set-up, not from the subject.",
)
