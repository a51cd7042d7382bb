"""Whether the model had to be loaded or fed on a guess. If that is wrong, so is every test."""

from collections.abc import Iterator

from eclad_rapids._formatting import without_folders
from eclad_rapids.checks.check import Check, Measurements
from eclad_rapids.checks.finding import DOUBT, Finding, to_accept
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.things import cause_id

KIND = "guess"

# A store keeps its warnings as text, whichever release wrote it, so each is known by a phrase.
GUESSES = {
    "transparency": ("have transparent parts", "how the model saw transparent parts is a guess"),
    "normalisation": ("without its image processor", "the model's mean and std are a guess"),
    "intensity": ("images are nearly black", "the images' range of intensities is a guess"),
    "transform-input": ("with transform_input=True", "the model's scaling of its input is a guess"),
    "library": ("when its own library calls it", "the model is not fed as its library feeds it"),
    "checkpoint": ("no place for the checkpoint's", "the model ignores a part of its checkpoint"),
    "last-layer": ("was loaded as the model's", "the model's last layer is a guess"),
    "output": ("that could be its logits", "which output holds the logits is a guess"),
    "embedding": ("may return an embedding", "that the model gives class scores is a guess"),
    "labels": ("look like lists of names", "that each label is one class is a guess"),
    "folders": ("are taken for classes", "that the folders are classes is a guess"),
    "splits": ("are listed in several splits", "the splits list some of the same images"),
    "repair": ("are from a repair", "the weights are from a repair that was not proven"),
}


def guess_in(warning: str) -> str | None:
    """Return the name of the guess that a run's warning is about, if it is about one."""
    return next((name for name, (phrase, _) in GUESSES.items() if phrase in warning), None)


def _judge(measured: Measurements, _limits: Limits) -> Iterator[Finding]:
    for warning in measured.run.attributes["warnings"]:
        if (name := guess_in(warning)) is not None:
            subject = cause_id(KIND, name)
            yield Finding(
                KIND,
                DOUBT,
                without_folders(warning),
                cause=GUESSES[name][1],
                next_step="Settle that as the finding says, and check again with --overwrite. If "
                f"it is right as it is, run `{to_accept(subject)}` on this store.",
                weight=3,  # It may be why the model seems to do poorly.
                subject=subject,
                is_gap=True,
            )


CHECK = Check(kind=KIND, revision=1, judge=_judge)
