"""Choosing the pairs that a report shows, and drawing them from previews in their true colours."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

from eclad_rapids.audits.session import Arrays, AuditSession, Measured, Picture
from eclad_rapids.checks.check import severity
from eclad_rapids.checks.finding import Finding
from eclad_rapids.execution.journal import Record
from eclad_rapids.experiments.edit import ASKED_IN_PLACE, CONCEPT, FRAME, own_sham
from eclad_rapids.experiments.editors import editor, outlines_of, resized
from eclad_rapids.experiments.effects import Effect, Test
from eclad_rapids.experiments.filling import at_size
from eclad_rapids.experiments.trials import images_by_role
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.runs.things import SUBJECT, Thing, unpacked
from eclad_rapids.sources.previews import preview
from eclad_rapids.sources.windows import resize_labels

_MAX_OUTLINED = 40
_MAX_CONCEPTS, _MAX_FINDINGS, _MAX_MASKED = 20, 24, 6
_THING_CAPTIONS = (
    *("With it", "Taken out", "Sham: exchanged for another of its kind"),
    *("An image without it", "Pasted in", "Sham: other pixels in the same shape"),
)
_SUSPECT_CAPTIONS = (
    *("An image with this answer", "With the suspect", "Sham: other pixels in the same shape"),
    *("An image with another answer", "With the suspect", "Sham: other pixels in the same shape"),
)


class _Shown(NamedTuple):
    """Holds one pair, with the model's odds and the pictures of its variants."""

    images: list[int]
    output: int
    odds: np.ndarray
    wins: np.ndarray
    drawn: Record


def _draw(session: AuditSession, tests: Sequence[Test]) -> list[_Shown]:
    """Draw a typical pair of each test, among those that show its result."""
    parts, answers, chosen = [], [], session.experiments.trials.of(tests)
    for test in tests:
        trials = chosen.of([test])
        row = trials.telling_row(session.experiments.effects[test])
        parts.append(trials.pairs.iloc[[row]])
        answers.append((trials.odds[row].astype(float), trials.wins[row]))
    drawn = session.experiments.map("Drawing pairs", draw_pair, parts)
    roles = ["image", "donor", "donor_sham"]
    return [
        _Shown(pair[roles].iloc[0].tolist(), pair["output"].iloc[0], *values, pictures)
        for pair, values, pictures in zip(parts, answers, drawn, strict=True)
    ]


def concept_pictures(session: AuditSession, order: Sequence[int]) -> Measured:
    """Return the arrays with a pair for each of the first concepts that have one."""
    concepts = [c for c in order if (CONCEPT, c) in session.experiments.effects][:_MAX_CONCEPTS]
    if not (shown := _draw(session, [(CONCEPT, concept) for concept in concepts])):
        return Measured({})
    pixels, masks = (np.stack([each.drawn[name] for each in shown]) for name in ("pixels", "mask"))
    arrays: Arrays = {
        "pair_concept": (np.array(concepts), ("pair",)),
        "pair_images": (np.array([each.images for each in shown]), ("pair", "role")),
        "pair_mask": (masks, ("pair", "y", "x")),
        "pair_pixels": (pixels, ("pair", "variant", "y", "x", "colour")),
        "pair_odds": (np.array([each.odds for each in shown]), ("pair", "variant")),
        "pair_wins": (np.array([each.wins for each in shown], np.uint8), ("pair", "variant")),
    }
    return Measured({}, arrays)


def _labelled(
    session: AuditSession, effects: Sequence[Effect], captions: Sequence[Sequence[str]]
) -> list[Picture]:
    pictures, pairs = [], _draw(session, [effect.test for effect in effects])
    for effect, texts, shown in zip(effects, captions, pairs, strict=True):
        about = session.run.plan.output_name(shown.output)
        masks = [shown.drawn.get("mask"), *[None] * len(texts)]
        variants = zip(texts, shown.drawn["pixels"], shown.odds, shown.wins, masks, strict=False)
        for text, pixels, odds, wins, mask in variants:
            answer = about, float(expit(odds)), bool(wins)
            pictures.append(Picture(effect.topic, text, pixels, *answer, mask))
    return pictures


def finding_pictures(session: AuditSession, findings: Sequence[Finding]) -> list[Picture]:
    """Draw a pair for each of the worst findings about things or the whole image."""
    tested = (finding for finding in findings if finding.test and finding.concept is None)
    worst = sorted(tested, key=lambda each: (severity(each), -each.weight))[:_MAX_FINDINGS]
    effects = [finding.test for finding in worst if finding.test is not None]
    return _labelled(session, effects, [_captions(session, effect.edit) for effect in effects])


def thing_pictures(session: AuditSession, things: Sequence[Thing]) -> Measured:
    """Outline each of the first things in a few images, where no experiment can show it."""
    pictures = []
    for thing in [each for each in things if each.role != SUBJECT][:_MAX_OUTLINED]:
        ranked = thing.outlines.images[np.argsort(thing.outlines.areas, kind="stable")]
        typical = (
            np.unique(ranked[np.array([2, 3, 4]) * len(ranked) // 6]) if len(ranked) else ranked
        )
        for image, mask in zip(typical, unpacked(thing.outlines.at(typical)), strict=True):
            pixels = preview(session.images, image)
            mask = resize_labels(mask, pixels.shape[:2]).astype(np.uint8)
            pictures.append(Picture(thing.id, session.images.names[image], pixels, mask=mask))
    return Measured({}, pictures=pictures)


def _captions(session: AuditSession, edit: str) -> tuple[str, ...]:
    if (suspect := session.setup.suspects.get(edit)) and suspect.outlines is None:
        return _SUSPECT_CAPTIONS
    if edit not in session.setup.edits:
        return _THING_CAPTIONS
    if (sham := own_sham(session.setup.edits[edit])) is not None:
        return "An image", f"With {edit}", f"Sham: only {sham.key}"
    return tuple(text.format(edit) for text in session.run.plan.task.words.aspect_captions)


def mask_pictures(session: AuditSession, effects: Sequence[Effect]) -> list[Picture]:
    """Draw a pair for each of the classes whose answers survive most often."""
    shown = sorted(effects, key=lambda effect: effect.take_out.raw_flips.mean)[:_MAX_MASKED]
    captions = ("A marked image", "Its marked region taken out", "Sham: taken out elsewhere")
    return _labelled(session, shown, [captions] * len(shown))


def draw_pair(worker: ExperimentWorker, pairs: pd.DataFrame) -> Record:
    """Return the uint8 `pixels` of one pair's variants, and the `mask` of its region if any."""
    (pair,) = pairs.itertuples()
    roles = images_by_role(pairs)[0].tolist()
    previews = {image: preview(worker.images, image) for image in set(roles)}
    variants_of, place = editor(worker, pairs), worker.places(pairs)
    with worker.device.computing():
        images = worker.upload(np.stack([previews[image] for image in roles])[:, None]).float()
        made = variants_of(images, slice(1))
        shown = [images[0], *made[:2], *([images[1], *made[2:]] if len(made) > 2 else ())]
        drawn = {"pixels": torch.cat(shown).clamp(0, 255).round().byte()}
        if isinstance(getattr(pair, "outlines", None), bytes):
            drawn["mask"] = at_size(outlines_of(worker, pairs)[0], shown[0])[0].byte()
        elif place and pair.edit in ASKED_IN_PLACE:
            drawn["mask"] = resized(place(slice(1)), images.shape[2:4])[0, 0].byte()
        elif pair.edit == FRAME and worker.is_padded:
            drawn["mask"] = worker.upload(worker.frame(roles[0], images.shape[2:4])).byte()
    return worker.device.download(drawn)
