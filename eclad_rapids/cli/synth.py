"""`eclad synth`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.options.studies import SynthesizeOptions


@with_flags(SynthesizeOptions)
def synth(arguments: Arguments) -> Outcome:
    """Draw one of the paper's synthetic datasets, with exact masks."""
    data = eclad.synthesize(**arguments)
    masks = arguments["out"] / "components"
    return Outcome({"data": str(data), "masks": str(masks)}, f"Images: {data}\nMasks:  {masks}")
