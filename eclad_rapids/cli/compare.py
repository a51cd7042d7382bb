"""`eclad compare`."""

import eclad_rapids as eclad
from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import labelled_lines, table
from eclad_rapids.options.repairs import CompareOptions

_WHY = (
    "--fail-on worse passes only a run that is shown to be no worse. A finding that you mark as "
    "expected in the later run stops counting."
)


@with_flags(CompareOptions)
def compare(arguments: Arguments) -> Outcome:
    """Show which concepts, findings and answers differ between two runs on the same images."""
    result = eclad.compare(**arguments)
    document = result._document()
    counts = result.concepts["status"].value_counts(sort=False)
    conclusion = {
        "Matches": ", ".join(f"{count} {status}" for status, count in counts.items()),
        "Outcome": result.outcome,
        "Verdict": result.verdict,
        "Failed": result.failed and _WHY,
        "Report": document["report"],
    }
    changes = table((each["change"], each["text"]) for each in result.changes)
    text = "\n\n".join(filter(None, [changes, labelled_lines(conclusion)]))
    return Outcome(document, text, failed=result.failed)
