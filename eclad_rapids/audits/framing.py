"""How many of the model's answers change when the image is padded or zoomed a little."""

import numpy as np
import torch
from torch.nn import functional

from eclad_rapids.audits.session import AuditSession, Measured, pictures_with_odds
from eclad_rapids.audits.worker import AuditWorker
from eclad_rapids.images.previews import preview
from eclad_rapids.runs.answers import LACKS

_MARGIN = 0.05  # what padding adds to each edge and zooming cuts from it, as a share of the side
_MAX_IMAGES = 64
_CAPTIONS = {"padding": "Padded with black", "zoom": "Zoomed in"}


def variants(images: torch.Tensor) -> torch.Tensor:
    """Return (image, 1, y, x, channel) images as they are, as a sham, padded and zoomed.

    The sham is shrunk as far as the padded one and enlarged again, so it shows what resizing does.
    """
    planes = images[:, 0].permute(0, 3, 1, 2)
    height, width = planes.shape[2:]
    top, left = (max(1, round(_MARGIN * side)) for side in (height, width))

    def resized(values: torch.Tensor, *size: int) -> torch.Tensor:
        return functional.interpolate(values, size, mode="bilinear", antialias=True)

    shrunk = resized(planes, height - 2 * top, width - 2 * left)
    padded = functional.pad(shrunk, (left, left, top, top))
    zoomed = resized(planes[..., top:-top, left:-left], height, width)
    edited = [planes, resized(shrunk, height, width), padded, zoomed]
    return torch.stack(edited, dim=1).permute(0, 1, 3, 4, 2)


def change_framing(session: AuditSession) -> Measured:
    """Count the flips under padding and under zoom, and draw the image that each affects most."""
    answered = session.audited[session.predicted[session.audited] != LACKS]
    if not len(answered):
        return Measured({"framing": []})
    # Images in class folders are ordered by class, so even steps take some of each.
    chosen = answered[:: -(-len(answered) // _MAX_IMAGES)]
    outputs = session.predicted[chosen]
    parts = session.by_block("Padding and zooming", _run_images, chosen, chosen, outputs)
    odds, top = (np.concatenate(values) for values in zip(*parts, strict=True))
    flips = (top != top[:, :1]).mean(axis=0).tolist()
    rows, pictures = [], []
    for column, (change, caption) in enumerate(_CAPTIONS.items(), start=2):
        figures = {"images": len(chosen), "flips": flips[column], "sham_flips": flips[1]}
        rows.append({"change": change} | figures)
        worst, shown = (odds[:, column] - odds[:, 1]).argmin(), [0, column, 1]
        pixels = torch.tensor(preview(session.images, chosen[worst]))[None, None].float()
        drawn = variants(pixels)[0, shown].round().byte().numpy()
        name = session.run.plan.output_name(outputs[worst])
        captions = ("The image that is affected most", caption, "Sham: only resized")
        pictures += pictures_with_odds(change, name, captions, drawn, odds[worst, shown])
    return Measured({"framing": rows}, pictures=pictures)


def _run_images(
    worker: AuditWorker, block: int, positions: np.ndarray, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    here = worker.plan.indices_in_block(block, positions)
    return worker.answers(positions[here, None], outputs[here], variants)
