"""Whether the model goes by the colour cast or the saturation."""

from eclad_rapids.checks.aspect import aspect_check

CHECK = aspect_check(
    "colour",
    revision=1,
    name="the overall colour",
    suspicion="A cast over the whole image usually comes from the light or the camera.",
    needs=frozenset({"colour"}),
    if_unmet="Colour was not tested: the model takes grey images.",
)
