"""What a name may accuse: the subject and a real flaw stay clear, even if they are misnamed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from eclad_rapids.audits import naming, thing_roles, thing_tests
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.references.descriptions import Look
from eclad_rapids.references.names import Lexicon, Reading
from eclad_rapids.runs.things import GRID, Outlines, Thing, unpacked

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


def test_a_thing_spares_smaller_ones_and_takes_the_place_of_its_like():
    thing, like, tag = band("part", 0, 8), band("part", 8, 16), band("mark", 60, 62)
    spared = thing_tests._with_smaller(Outlines.joined([]), thing, [thing, like, tag], Limits())
    np.testing.assert_array_equal(spared.rows, tag.outlines.rows)


@pytest.mark.parametrize(("has_subject", "rows"), [(False, range(40, 44)), (True, [0, 1, 2, 3])])
def test_a_mark_is_tested_without_the_flaw_in_its_outline(monkeypatch, has_subject, rows):
    flaw = replace(band("concept", 0, 4), id="0")
    both = Outlines.joined([flaw.outlines, band("mark", 40, 44).outlines])
    things = [replace(band("mark", 0, 0), outlines=both, role="foreign")]
    things += [replace(band("part", 10, 30), role="subject")] * has_subject
    monkeypatch.setattr(thing_tests, "union_in", lambda *_: flaw.outlines)
    session = SimpleNamespace(setup=SimpleNamespace(limits=Limits()))
    mark = next(thing_tests._apart(session, thing_tests.Inventory(things, [flaw], [])))
    kept = np.flatnonzero(unpacked(mark.outlines.rows).any(axis=(0, 2)))
    assert kept[:4].tolist() == list(rows)
