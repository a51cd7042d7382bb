"""Naming concepts and things, from how a few images change when they are taken out."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from eclad_rapids.audits.session import AuditSession
from eclad_rapids.backend.device import slices
from eclad_rapids.execution.journal import Record, joined
from eclad_rapids.experiments.editors import outlines_of, with_outlines
from eclad_rapids.experiments.filling import at_size, filled, grown
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.references.descriptions import Look
from eclad_rapids.references.names import Lexicon, Reading
from eclad_rapids.references.networks import as_photographs, means_within
from eclad_rapids.references.vocabulary import FLAWS, MARKS
from eclad_rapids.runs.things import MARK, TINY_BELOW, Thing, unpacked
from eclad_rapids.sources.previews import preview

_VIEWS, _VIEWS_IF_LARGE, _LARGE_FROM = 4, 2, 0.1
_VIEWS_FOR_PLACE, _ROWS_PER_TASK = 32, 32
_OF_VIEWS, _OF_PATCHES = 0.4, 1.35  # the weights of a meaning's two sources, if it has both
_REACH = 5  # cells
_SIDE = 160  # which costs half as much as the reference's own, and names as well


class Name(NamedTuple):
    """Holds the words for a thing, and what they rest on."""

    noun: str
    look: Look
    reading: Reading | None  # None without the references
    looks_drawn: bool = False  # whether it seems to have been added to the image

    @property
    def is_description(self) -> bool:
        return self.noun == self.look.noun()

    @property
    def text(self) -> str:
        if self.is_description:
            return self.look.placed(self.noun)
        words = self.look.in_colour(self.noun) if self.looks_drawn else self.noun
        return self.look.placed(words) if self.looks_drawn or self.look.is_small else words


def name_all(session: AuditSession, things: Sequence[Thing]) -> list[Name]:
    """Name things from their first images, among those of their classes if there are any."""
    if not things:
        return []
    given, rank = session.run.answers.given().tocsc(), session.experiments.draw.rank
    tables, masks = [], []
    for number, thing in enumerate(things):
        images, areas = thing.outlines.images, thing.outlines.areas
        is_own = np.isin(images, given[:, [thing.target]].indices)
        order = np.lexsort((rank[images], areas < thing.area, ~is_own))
        rows = thing.outlines.rows[order]
        masks.append(unpacked(rows[: min(_VIEWS_FOR_PLACE, is_own.sum() or len(rows))]))
        count = _VIEWS_IF_LARGE if thing.area >= _LARGE_FROM else _VIEWS
        table = pd.DataFrame({"thing": number, "image": images[order[:count]]})
        tables.append(with_outlines(table, rows[:count]))
    views = pd.concat(tables, ignore_index=True)
    parts = [views[rows] for rows in slices(len(views), _ROWS_PER_TASK)]
    found = joined(session.experiments.map("Naming things", look_at, parts))
    by_thing = views.groupby("thing").indices.values()
    looks = [Look.of(own, found["colour"][rows]) for own, rows in zip(masks, by_thing, strict=True)]
    if session.setup.glossary is None:
        return [Name(look.noun(), look, None) for look in looks]
    lexicon = session.workers.call(_lexicon)
    targets = [things[number].target for number in views["thing"]]
    usual = lexicon.usual_words(
        pd.DataFrame(found["rest"]).groupby(np.array(targets)).mean().to_numpy()
    )
    return [
        _name(thing, look, lexicon, found["meaning"][rows].mean(axis=0), usual)
        for thing, look, rows in zip(things, looks, by_thing, strict=True)
    ]


def _lexicon(worker: ExperimentWorker) -> Lexicon:
    return worker.lexicon


def _name(
    thing: Thing, look: Look, lexicon: Lexicon, meaning: np.ndarray, usual: np.ndarray
) -> Name:
    assert thing.target is not None
    if thing.meaning is not None:  # Taking a part out also changes what its subject looks like.
        meaning = _OF_VIEWS * meaning + _OF_PATCHES * thing.meaning
    reading = lexicon.read(meaning, thing.target, usual)
    looks_drawn = reading.is_sure and reading.group == MARKS
    if thing.kind == MARK and reading.group != FLAWS:  # The finder alone takes scratches for marks.
        looks_drawn = reading.group == MARKS or (bool(thing.name) and not reading.is_sure)
    noun = reading.word if reading.is_sure else look.noun()
    if looks_drawn and not reading.is_sure:  # The finder has said that it is some kind of mark.
        noun = thing.name or "a burnt-in mark"
    return Name(noun, look, reading, looks_drawn)


def _colours(images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Return the colour by which each outline stands out from what lies around it, from 0 to 1."""

    def mean(weights: torch.Tensor) -> torch.Tensor:
        return functional.normalize(weights.flatten(1), p=1)[:, None] @ images.flatten(1, 2)

    is_tiny = masks.float().mean(dim=(1, 2), keepdim=True) < TINY_BELOW
    inside = grown(masks, _REACH).where(is_tiny, masks)
    around = mean(at_size(grown(inside, 2 * _REACH) & ~inside, images).float())
    return (
        mean(((images - around[:, None]).square().sum(dim=3) + 1) * at_size(inside, images))[:, 0]
        / 255
    )


def look_at(worker: ExperimentWorker, views: pd.DataFrame) -> Record:
    """Return the `colour` within each view's outline, and with the references its `meaning`.

    That is set against the image with the outline filled in from its surroundings, whose own
    meaning is the `rest`. That cancels much of what the whole image is of.
    """
    previews = np.stack([preview(worker.images, image) for image in views["image"]])
    with worker.device.computing():
        images, (masks,) = worker.upload(previews).float(), outlines_of(worker, views)
        found = {"colour": _colours(images, masks)}
        if worker.setup.glossary is not None:
            without = filled(images, masks, images, ~grown(masks, 2))
            references, both = worker.references, torch.cat([images, without])
            tokens = references.word_tokens(as_photographs(both, _SIDE))
            inside = means_within(tokens, masks.repeat(2, 1, 1)[:, None])[:, 0]
            own, other = references.local_meanings(inside).chunk(2)
            whole, other_whole = references.meanings(tokens).chunk(2)
            found |= {"meaning": own - other / 2 + whole - other_whole, "rest": other_whole}
    return worker.device.download(found)
