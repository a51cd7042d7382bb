"""`eclad study`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import describe_study
from eclad_rapids.options.studies import StudyOptions


@with_flags(StudyOptions)
def study(arguments: Arguments) -> Outcome:
    """Generate, train, extract and validate over a grid. The same command again resumes."""
    return describe_study(eclad.run_study(**arguments))
