"""Whether a little zoom changes the model's answers."""

from eclad_rapids.checks.framing import framing_check

CHECK = framing_check("zoom", revision=2, change="Zooming in by a tenth")
