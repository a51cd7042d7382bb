"""The `eclad` command: parse, call, print. Heavy imports wait until a command runs."""

import io
import sys

import typer

from eclad_rapids._version import __version__
from eclad_rapids.cli import checks, first_steps, repairs, review, runs, scores, stores, studies
from eclad_rapids.cli.command import BROKEN, Commands, as_command

app = typer.Typer(
    cls=Commands,
    help="Find the visual concepts an image model uses, where they are and how much they matter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

for _function in (
    first_steps.demo,
    checks.check,
    checks.check_data,
    runs.extract,
    runs.explain,
    stores.report,
    review.review,
    runs.find,
    repairs.repair,
    repairs.compare,
    stores.info,
    runs.layers,
    first_steps.doctor,
    first_steps.download,
    studies.synth,
    studies.train,
    checks.audit,
    studies.validate,
    studies.study,
    scores.consistency,
    scores.fairness,
):
    app.command()(as_command(_function))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(__version__, flush=True)
        raise typer.Exit


@app.callback()
def _options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Print the version."
    ),
) -> None:
    pass


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Python does this for stderr already.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="eclad")
    except OSError as error:  # Commands handle their own, so this is the help or the version.
        message = f"Error: Cannot print: {error.strerror}. Send the output somewhere else."
        print(message, file=sys.stderr)
        sys.exit(BROKEN)
