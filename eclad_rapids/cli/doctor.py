"""`eclad doctor`."""

from dataclasses import asdict

from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.output import table


def doctor() -> Outcome:
    """Say what is installed, what will be used, and how to get what is missing."""
    from eclad_rapids.doctor import diagnose

    found = diagnose()
    packages = ((name, version or "not installed") for name, version in found.packages.items())
    sections = {
        "Installed": table(packages),
        "Will be used": table(found.will_use.items()),
        "GPU against CPU": found.self_test,
        "To do": "\n".join(found.advice) or "Nothing.",
    }
    text = "\n\n".join(
        f"{title}\n  " + body.replace("\n", "\n  ") for title, body in sections.items()
    )
    return Outcome(asdict(found), text, is_broken=not found.healthy)
