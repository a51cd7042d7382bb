"""The reports of attribution consistency and of fairness."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib import colormaps
from PIL import Image, ImageDraw

from eclad_rapids.report.pages import as_text, render
from eclad_rapids.report.pictures import jpeg_uri
from eclad_rapids.scores.terms import (
    ATTRIBUTIONS,
    DISAGREE,
    INCONCLUSIVE,
    INSEPARABLE,
    NO_EVIDENCE,
    leans_to,
)

if TYPE_CHECKING:
    from eclad_rapids import Consistency, Fairness
    from eclad_rapids.api.results.scores import ScoreResult

# These bound a page's size.
_MAX_MODELS, _MAX_LABELS, _MAX_LISTED = 6, 10, 200

# The CSS class of a cell whose verdict names no concept.
_VERDICT_STYLES = {DISAGREE: "mixed", INCONCLUSIVE: "mixed", INSEPARABLE: "void", NO_EVIDENCE: ""}


def _page(template: str, result: ScoreResult, **values: Any) -> str:
    """Render a template with its own values, and those that both reports use."""
    attributes = result.attributes
    models = {"model": attributes["models"][0]["name"], "weights": attributes["model_names"]}
    return render(
        template,
        name=result.path.name.removesuffix(".zarr"),
        warnings=result.warnings,
        missed=result.without_detection[:_MAX_LISTED],
        settings=as_text(models | attributes["settings"]),
        **values,
    )


def _heat_map(values: np.ndarray, size: tuple[int, int], signed: bool) -> str:
    """Draw an attribution map in colour, as a data URI."""
    # Scaling by the maximum would let a few extreme pixels leave the rest black.
    scaled = values / (np.quantile(np.abs(values), 0.995) or 1)
    colours = colormaps["RdBu_r"]((scaled + 1) / 2) if signed else colormaps["inferno"](scaled)
    picture = Image.fromarray((colours[..., :3] * 255).astype(np.uint8))
    return jpeg_uri(picture.resize(size, Image.Resampling.BILINEAR))


def _picture_row(result: Consistency, model: int, image: int) -> dict[str, Any]:
    """Draw an image with any detected box on it, its five maps, and their mean."""
    store = result._current_store()
    settings = result.attributes["settings"]
    position = result.read("examples/image").tolist().index(image)
    picture = Image.fromarray(store.read("examples/pixels", position))
    if (box := store.read("box", model, image)).any():
        ImageDraw.Draw(picture).rectangle(
            (box * picture.width / settings["size"][1]).tolist(), outline="yellow"
        )
    maps = store.read("maps", model, image).astype(np.float32)
    lengths = np.linalg.norm(maps, axis=(1, 2), keepdims=True).clip(1e-12)
    mean_map = (maps / lengths).mean(axis=0)
    heat = [_heat_map(m, picture.size, settings["signed"]) for m in (*maps, mean_map)]
    return {"pictures": [jpeg_uri(picture), *heat]}


def consistency_page(result: Consistency) -> str:
    images, cosine = result.images, result.read("cosine")
    sections = [
        {
            "name": result.attributes["model_names"][model],
            "matrix": np.nanmean(cosine[model], axis=0).tolist(),
            **{
                group: [
                    images.iloc[model * cosine.shape[1] + image].to_dict()
                    | _picture_row(result, model, image)
                    for image in chosen
                ]
                for group, chosen in shown.items()
            },
        }
        for model, shown in enumerate(result.attributes["shown"][:_MAX_MODELS])
    ]
    models = result.models.to_dict("records")
    return _page("consistency.html", result, models=models, sections=sections, methods=ATTRIBUTIONS)


def fairness_page(result: Fairness) -> str:
    names, layers = result.attributes["concept_names"], result.layers
    sections = []
    for label, rows in list(result.pairs.groupby("label", sort=False))[:_MAX_LABELS]:
        pairs = rows.to_dict("records")
        cells = {}
        for pair in pairs:
            in_pair = (layers[["label", "a", "b"]] == [label, pair["a"], pair["b"]]).all(axis=1)
            pair["layers"] = layers[in_pair].to_dict("records")
            for row, column, score in (("a", "b", pair["score"]), ("b", "a", 1 - pair["score"])):
                side = "towards" if pair["verdict"] == leans_to(pair[row]) else "away"
                style = _VERDICT_STYLES.get(pair["verdict"], side)
                cells[pair[row], pair[column]] = (score, pair["verdict"], style)
        sections.append(
            {"label": label, "images": pairs[0]["images"], "cells": cells, "pairs": pairs}
        )
    pixels, concept_of = result.read("examples/pixels"), result.read("examples/concept")
    examples = {
        name: [jpeg_uri(p) for p in pixels[concept_of == k]] for k, name in enumerate(names)
    }
    n_labels = result.pairs["label"].nunique()
    return _page("fairness.html", result, sections=sections, examples=examples, n_labels=n_labels)
