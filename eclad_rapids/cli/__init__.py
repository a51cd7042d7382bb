"""The `eclad` command: parse, call, print. Heavy imports wait until a command runs."""

import io
import sys

import typer

from eclad_rapids._version import __version__
from eclad_rapids.cli import (
    audit,
    check,
    compare,
    consistency,
    demo,
    doctor,
    explain,
    extract,
    fairness,
    find,
    info,
    layers,
    repair,
    report,
    review,
    study,
    synth,
    train,
    validate,
)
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
    demo.demo,
    check.check,
    extract.extract,
    explain.explain,
    report.report,
    review.review,
    find.find,
    repair.repair,
    compare.compare,
    info.info,
    layers.layers,
    doctor.doctor,
    synth.synth,
    train.train,
    audit.audit,
    validate.validate,
    study.study,
    consistency.consistency,
    fairness.fairness,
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
    if isinstance(sys.stdout, io.TextIOWrapper):  # for the help, which Typer prints
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="eclad")
    except OSError as error:  # Commands handle their own, so this is the help or the version.
        message = f"Error: Cannot print: {error.strerror}. Send the output somewhere else."
        print(message, file=sys.stderr)
        sys.exit(BROKEN)
