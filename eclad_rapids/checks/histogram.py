"""Whether the model goes by the distribution of grey levels."""

from eclad_rapids.checks.aspect import aspect_check

CHECK = aspect_check(
    "histogram",
    revision=1,
    name="the histogram (brightness and contrast)",
    suspicion="That usually comes from the exposure or the processing, not from the subject.",
)
