"""Whether the model goes by detail that a class's images share in one place."""

from eclad_rapids.checks.aspect import aspect_check

CHECK = aspect_check(
    "pattern",
    revision=1,
    name="a fixed pattern (the same marks in the same place)",
    suspicion=(
        "A watermark or a sensor's flaw does that, though a real cause in aligned images can too."
    ),
    remedy="remove the marks, or put them into all classes alike",
    weight=0.6,
)
