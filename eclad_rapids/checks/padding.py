"""Whether a thin black border changes the model's answers."""

from eclad_rapids.checks.framing import framing_check

CHECK = framing_check("padding", revision=2, change="Padding each edge with 5% of black")
