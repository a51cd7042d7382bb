"""A concept's numbers in plain words."""

from eclad_rapids._formatting import percent
from eclad_rapids.errors import some_of
from eclad_rapids.runs.outcomes import CONFIRMED, INCONCLUSIVE, WITHOUT_EFFECT
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import Caveat, Summary

SOME_FROM = 0.25  # the size of an importance that is no longer weak


def _strength(importance: float) -> str:
    if abs(importance) >= 0.6:
        return "Strong"
    return "Some" if abs(importance) >= SOME_FROM else "Weak"


def headline(summary: Summary, concept: int) -> str:
    """Say in one phrase what a concept does to the model's decision."""
    outcome, caveat = summary.outcome(concept), summary.caveat(concept)
    if not summary.area[concept].any():
        return "Not found in any image"
    if not summary.task.has_answers:
        return f"In {percent(summary.overall.presence[concept])} of the images, with no importance"
    if caveat is not None:
        tested = "though it has an effect" if outcome == CONFIRMED else outcome
        return f"{_caveat_phrase(summary, concept, caveat)} ({tested})"
    if outcome == WITHOUT_EFFECT:
        return "No effect in the experiments"
    if outcome == INCONCLUSIVE:
        return "Inconclusive in the experiments"
    if outcome == CONFIRMED and (favoured := summary.evidence_for(concept)) is not None:
        return summary.task.speaks_for(summary.class_names[favoured], is_confirmed=True)
    return _untested_headline(summary, concept)


def _untested_headline(summary: Summary, concept: int) -> str:
    names = summary.class_names
    importance, support = summary.importance[concept], summary.support[concept]
    if not summary.matters(concept):
        return "Little effect on the decision (untested)"
    if summary.traits.measures_accuracy:
        return f"{_strength(importance)} {'gain' if importance > 0 else 'loss'} in accuracy"
    if (favoured := summary.evidence_for(concept)) is not None:
        return summary.task.speaks_for(names[favoured], is_confirmed=False)
    if support.min() < 0:
        return f"May speak against “{names[support.argmin()]}” (untested)"
    return "Too rare to count as evidence for a class"


def _caveat_phrase(summary: Summary, concept: int, caveat: Caveat) -> str:
    names = summary.class_names
    if caveat.kind == "rare":
        return f"In too few images to speak for a class, only {caveat.detail}"
    if caveat.kind == "both ways":
        first = names[summary.class_to_test(concept)]
        return f"Pushes both ways, towards “{first}” and “{names[caveat.detail]}”"
    if caveat.kind == "halo":
        return f"Only the rim around {summary.review.label(caveat.detail)}"
    return "Only marks a position, the same in every class"


def details(summary: Summary, concept: int) -> str:
    """Say in a few sentences where a concept appears, and what experiments on it have shown."""
    names, presence = summary.class_names, summary.presence[concept]
    if not summary.task.has_answers:
        return _merge_sentence(summary, concept)
    supported = summary.supported_class(concept)
    main = int(presence.argmax()) if supported is None or not presence[supported] else supported
    verb = "is part of the evidence" if summary.traits.has_evidence_maps else "appears"
    text = f"It {verb} in {percent(presence[main])} of the “{names[main]}” images"
    size, overall = summary.class_sizes[main], summary.overall
    # The evidence method looks for a concept only where the model gives its class.
    if size < overall.n_images and not summary.traits.has_evidence_maps:
        count = round(overall.presence[concept] * overall.n_images - presence[main] * size)
        elsewhere = count / (overall.n_images - size)
        text += f" and in {percent(elsewhere)} of the others"
    sentences = (
        f"{text}.",
        _merge_sentence(summary, concept),
        experiment_sentences(summary, concept),
    )
    return " ".join(filter(None, sentences))


def _merge_sentence(summary: Summary, concept: int) -> str:
    if summary.strongest_part is None or not (parts := summary.review.parts(concept)):
        return ""
    return (
        f"It unites concepts {some_of([concept, *parts], 10)}. Its importance and any experiments "
        f"are those of concept {summary.measured_as(concept)} alone, the strongest of them."
    )


def experiment_sentences(summary: Summary, concept: int) -> str:
    """Say what pasting a concept in and taking it out did. Say nothing if that was not tried."""
    if summary.experiments is None:
        return ""
    row = summary.experiments.loc[concept]
    if not row["pairs"]:
        return row["reason"]
    name = summary.class_names[row["tested_class"]]
    pairs = "one pair" if row["pairs"] == 1 else f"{row['pairs']} pairs"
    return (
        f"In {pairs} of images, pasting it in turns {percent(row['paste_flips'])} of "
        f"the answers to “{name}”, against {percent(row['paste_sham_flips'])} for the sham. "
        f"Taking it out turns {percent(row['take_out_flips'])} away from “{name}”, against "
        f"{percent(row['take_out_sham_flips'])}. {row['reason']}"
    ).rstrip()


def no_local_evidence(run: StoredRun) -> str | None:
    """Name the classes for which the run found no local evidence, if there are any."""
    if not (names := run.no_local_evidence):
        return None
    return (
        f"There is no local evidence for {some_of(f'“{name}”' for name in names)}. No region sets "
        "those images apart, so the model probably goes by what they lack, or by the whole image."
    )
