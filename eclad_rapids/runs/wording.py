"""A concept's numbers in plain words."""

import numpy as np

from eclad_rapids._formatting import percent
from eclad_rapids.runs.summary import MATTERS_FROM, Summary


def _strength(importance: float) -> str:
    if abs(importance) >= 0.6:
        return "Strong"
    if abs(importance) >= 0.25:
        return "Some"
    return "Weak"


def headline(summary: Summary, concept: int) -> str:
    """Say in one phrase what a concept does to the model's decision."""
    names = summary.class_names
    importance, support = summary.importance[concept], summary.support[concept]
    if not summary.area[concept].any():
        return "Not found in any image"
    if abs(importance) < MATTERS_FROM:
        return "Little effect on the decision"
    if summary.traits.measures_accuracy:
        return f"{_strength(importance)} {'gain' if importance > 0 else 'loss'} in accuracy"
    if (favoured := summary.evidence_for(concept)) is not None:
        return f"{_strength(importance)} evidence for “{names[favoured]}”"
    if support.min() < 0:
        return f"{_strength(importance)} evidence against “{names[support.argmin()]}”"
    return "Too rare to count as evidence for a class"


def details(summary: Summary, concept: int) -> str:
    """Say in a few sentences where a concept appears, and which class it pushes towards."""
    names = summary.class_names
    presence, support = summary.presence[concept], summary.support[concept]
    favoured = summary.evidence_for(concept)
    main = int(presence.argmax()) if favoured is None else favoured
    text = f"It appears in {percent(presence[main])} of the “{names[main]}” images"
    others = np.arange(len(names)) != main
    if others.any():
        elsewhere = np.average(presence[others], weights=summary.class_sizes[others])
        text += f" and in {percent(elsewhere)} of the others"
    if favoured is None:
        return f"{text}."
    text += f". In “{names[main]}” images it pushes the model towards that class."
    rivals = np.flatnonzero(others & (support >= support[main] / 2))
    if len(rivals):
        rival = names[rivals[support[rivals].argmax()]]
        text += (
            f" But in “{rival}” images it pushes towards “{rival}”, "
            "so its meaning depends on what is around it."
        )
    return text
