"""Whether the model goes by what lies along the image's edges."""

from eclad_rapids.checks.aspect import aspect_check
from eclad_rapids.experiments.edit import FRAME_WIDTH

CHECK = aspect_check(
    "frame",
    revision=1,
    name=f"the frame (the outer {FRAME_WIDTH:.0%} of the image)",
    suspicion="Labels, borders and background lie there, though a real cause can too.",
    remedy="crop the edges off or make them alike in all classes",
    weight=0.7,
)
