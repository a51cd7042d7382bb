"""What a name may accuse: the subject and a real flaw stay clear, even if they are misnamed."""

import numpy as np
import pytest

from eclad_rapids.audits import naming, thing_roles
from eclad_rapids.references.descriptions import Look
from eclad_rapids.references.names import Lexicon, Reading
from eclad_rapids.runs.things import GRID, Outlines, Thing

LOOK = Look("grey", 0.5, "")


def band(kind, top, bottom, name=""):
    masks, images = np.zeros((3, GRID, GRID), bool), np.arange(3)
    masks[:, top:bottom] = True
    outlines = Outlines.of(images, masks)
    return Thing(kind=kind, target=0, role="unknown", outlines=outlines, searched=images, name=name)


def named(thing, word, group, class_fit):
    return thing_roles.Named(
        thing, naming.Name(word, LOOK, Reading(word, group, True, 1, class_fit))
    )


@pytest.mark.parametrize(
    ("top", "bottom", "role"), [(4, 36, "subject"), (4, 8, "foreign"), (36, 64, "foreign")]
)
def test_a_large_concept_on_the_subject_is_the_subject_whatever_its_name(top, bottom, role):
    subject = named(band("part", 0, 40), "buildings", "scenery", 1)
    concept = named(band("concept", top, bottom), "a colour chart", "marks", 0)
    assert thing_roles._role(concept, subject) == role


@pytest.mark.parametrize("drawn_kind", ["", "pen marks"])
@pytest.mark.parametrize(("word", "looks_drawn"), [(0, True), (1, False), (2, False)])
def test_only_a_word_for_marks_confirms_the_finder(word, looks_drawn, drawn_kind):
    words = {"writing": "marks", "electrodes": "things", "a scratch": "flaws"}
    words |= {f"filler {n}": "things" for n in range(9)}
    meanings = np.eye(len(words))
    lexicon, mark = Lexicon(words, meanings, meanings[-1:]), band("mark", 0, 2, drawn_kind)
    name = naming._name(mark, LOOK, lexicon, meanings[word], np.zeros(0, int))
    assert (name.noun, name.looks_drawn) == (list(words)[word], looks_drawn)
