"""Experiments on the whole image: exchanging one aspect, such as the lighting, between classes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from eclad_rapids.audits import effects, fixed_pattern
from eclad_rapids.audits.aspect_pairs import ROLES, choose_pairs
from eclad_rapids.audits.aspects import ASPECTS, within_range_of
from eclad_rapids.audits.findings.whole_image import worst_row
from eclad_rapids.audits.session import AuditSession, Measured, Picture, pictures_with_odds
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.previews import preview
from eclad_rapids.runs.summary import HANDFUL

_PAIRS_PER_TASK = 8
_PART_OF = {"grain": "texture"}  # These are two ways to test one thing, and share a finding.


def exchange_aspects(session: AuditSession, roaming: Sequence[int]) -> Measured:
    """Measure a row of figures for each aspect and class, and draw each aspect's worst class."""
    pairs, candidates, too_few, not_drawn = choose_pairs(session, roaming)
    left_out = {"classes_with_too_few": too_few, "classes_not_drawn": not_drawn}
    if not pairs:
        return Measured({"aspects": []} | left_out)
    everything = pd.concat(pairs.values(), ignore_index=True)
    tasks = range(math.ceil(len(everything) / _PAIRS_PER_TASK))
    tables = session.map("Testing the whole image", _run_pairs, tasks, everything)
    task = fixed_pattern.exchange_pattern
    parts = session.map("Testing fixed patterns", task, list(pairs), pairs, candidates)
    tables += [table.assign(aspect="pattern") for table, _ in parts]
    patterns = {output: found for output, (_, found) in zip(pairs, parts, strict=True)}

    def draw(pair: Any) -> np.ndarray:
        if pair.aspect == "pattern":
            return fixed_pattern.drawn_variants(session.images, pair, patterns[pair.output])
        pixels = np.stack([preview(session.images, getattr(pair, role)) for role in ROLES])
        edited = variants([pair.aspect], torch.from_numpy(pixels)[None].float())
        return edited[0, _columns_of(0)].round().byte().numpy()

    rows, pictures = [], []
    answers = pd.concat(tables)
    answers["kind"] = answers["aspect"].replace(_PART_OF)
    for kind, answered in answers.groupby("kind", sort=False):
        by_class = [table for _, table in answered.groupby(["output", "aspect"])]
        if kind == "frame":
            by_class = list(map(_with_clear_frames, by_class))
        found = [_figures(session, table) for table in by_class]
        pictures += _pictures(session, by_class[found.index(worst_row(found))], draw)
        rows += found
    return Measured({"aspects": rows} | left_out, pictures=pictures)


def _with_clear_frames(pairs: pd.DataFrame) -> pd.DataFrame:
    """Keep the pairs with clear frames, unless too few have them."""
    clear = pairs[pairs["has_clear_frames"]]
    return clear if clear["unit"].nunique() >= HANDFUL else pairs


def variants(aspects: Sequence[str], images: torch.Tensor) -> torch.Tensor:
    """Return each pair's carrier and partner, and then four edits for each aspect.

    Those are the take-out, its sham, the paste and its sham. `images` has the `ROLES` on axis 1.
    """
    carrier, partner, carrier_donor, partner_donor = images.unbind(1)
    edited = [carrier, partner]
    for give in (ASPECTS[aspect] for aspect in aspects):
        edited += [give(carrier, partner), give(carrier, carrier_donor)]
        edited += [give(partner, carrier), give(partner, partner_donor)]
    return within_range_of(images, torch.stack(edited, dim=1))


def _columns_of(position: int) -> list[int]:
    """Return where the `effects.VARIANTS` of the aspect at some position are, in `variants`."""
    first = 2 + 4 * position
    return [0, first, first + 1, 1, first + 2, first + 3]


def _run_pairs(worker: AuditWorker, task: int, pairs: pd.DataFrame) -> pd.DataFrame:
    """Return one task's share of the pairs `with_answers`, once for each `aspect`."""
    pairs = pairs.iloc[task * _PAIRS_PER_TASK :][:_PAIRS_PER_TASK]
    is_grey = worker.plan.preprocessing.channels == 1
    aspects = [aspect for aspect in ASPECTS if not (is_grey and aspect == "colour")]
    roles, outputs = pairs[ROLES].to_numpy(), pairs["output"].to_numpy()
    odds, top = worker.answers(roles, outputs, partial(variants, aspects))
    tables = []
    for position, aspect in enumerate(aspects):
        columns = _columns_of(position)
        answered = effects.with_answers(pairs, odds[:, columns], top[:, columns])
        tables.append(answered.assign(aspect=aspect))
    return pd.concat(tables)


def _figures(session: AuditSession, pairs: pd.DataFrame) -> dict[str, Any]:
    figures = effects.figures_of(pairs.reset_index(drop=True))
    if (aspect := pairs["aspect"].iloc[0]) == "frame":
        allowed = 0 if session.run.plan.task.is_spatial else 0.5
        figures["is_marked"] = bool(pairs["has_marked_frame"].mean() > allowed)
        figures["clear_frames"] = float(pairs["has_clear_frames"].mean())
    return {
        "aspect": pairs["kind"].iloc[0],
        "exchanged": aspect,
        "class": session.run.plan.output_name(pairs["output"].iloc[0]),
        "effect": min(figures["paste_effect"], figures["take_out_effect"]),
    } | figures


def _pictures(
    session: AuditSession, pairs: pd.DataFrame, draw: Callable[[Any], np.ndarray]
) -> list[Picture]:
    pair = effects.typical_pair(pairs)
    captions: tuple[str, ...] = (
        "An image",
        f"With another class's {pair.aspect}",
        "Sham: with its own class's",
        "An image of another class",
        f"With the first class's {pair.aspect}",
        "Sham: with its own class's",
    )
    if not session.run.plan.task.is_exclusive:
        sham = "Sham: with a like image's"
        other = "An image with the opposite answer"
        given = (f"With the other's {pair.aspect}", f"With the first one's {pair.aspect}")
        captions = ("An image", given[0], sham, other, given[1], sham)
    name = session.run.plan.output_name(pair.output)
    return pictures_with_odds(pair.kind, name, captions, draw(pair), effects.odds_of(pair))
