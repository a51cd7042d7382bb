"""Giving images the fine texture of others: their noise, blur, sharpening and stripes.

Texture is measured on patches, and the busiest ones are left out. A scratch would otherwise rule
the spectrum of a smooth image, and move across with it.
"""

import torch
from torch.nn import functional

from eclad_rapids.backend.constants import constant

_FINE_FROM = 1 / 16  # cycles per pixel; detail counts in full from twice that
_PATCH = 16  # pixels
_CALM_AND_BUSY = (0.4, 0.75)  # quantiles over the patches
_CALM_NOISE = 0.71  # the lower of those quantiles, for white noise of strength 1
_BUSY_NOISE = 1.7  # the higher of them for such noise, over the lower
_MAX_GAIN = 8
_FLOOR = 0.25  # in grey levels, which is about the noise of rounding


def texture(images: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
    """Exchange how strong the fine detail is at each frequency, relative to the contrast."""
    height, width = images.shape[1:3]
    # The image is mirrored, so that its opposite edges do not bleed into each other.
    planes = images.permute(0, 3, 1, 2)
    planes = torch.cat([planes, planes.flip(2)], dim=2)
    planes = torch.cat([planes, planes.flip(3)], dim=3)
    frequencies = constant(_frequencies, images.device, 2 * height, 2 * width)
    own, theirs = images.mean(dim=3), others.mean(dim=3)
    contrast = (own.std(dim=(1, 2)) + 1) / (theirs.std(dim=(1, 2)) + 1)
    wanted = _amplitudes(theirs * contrast[:, None, None], frequencies)
    gain, lacking = _gain_and_noise(_amplitudes(own, frequencies), wanted)
    noise = constant(_noise_spectrum, images.device, 2 * height, 2 * width)
    is_fine = (frequencies.norm(dim=2) / _FINE_FROM - 1).clamp(0, 1)
    spectrum = torch.fft.rfft2(planes, norm="ortho") * gain**is_fine
    spectrum += noise * (lacking * is_fine)
    return torch.fft.irfft2(spectrum, norm="ortho")[:, :, :height, :width].permute(0, 2, 3, 1)


def _frequencies(height: int, width: int) -> torch.Tensor:
    axes = (torch.fft.rfftfreq(width), torch.fft.fftfreq(height))
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), dim=2)


def _noise_spectrum(*size: int) -> torch.Tensor:
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    return torch.fft.rfft2(noise, norm="ortho")


def _amplitudes(grey: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    """Return the amplitudes of calm and of busy patches at (y, x, 2) frequencies, on axis 1."""
    side = min(_PATCH, *grey.shape[1:]) // 2 * 2
    patches = grey.unfold(1, side, side // 2).unfold(2, side, side // 2).flatten(1, 2)
    patches = patches - patches.mean(dim=(2, 3), keepdim=True)
    window = constant(torch.hann_window, grey.device, side)
    window = window[:, None] * window / window.square().mean()
    ranked = torch.fft.fft2(patches * window, norm="ortho").abs().sort(dim=1).values
    ranks = [round(share * (ranked.shape[1] - 1)) for share in _CALM_AND_BUSY]
    spectra = torch.fft.fftshift(torch.stack([ranked[:, r] for r in ranks], 1), dim=(2, 3)) + _FLOOR
    places = (2 * frequencies + 1 / side).expand(len(grey), -1, -1, -1)
    return functional.grid_sample(spectra, places, padding_mode="border", align_corners=False)


def _gain_and_noise(own: torch.Tensor, wanted: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the gain that makes detail as sharp as wanted, and the noise that it then lacks.

    Noise shows most in calm patches, and a large defect only in busy ones. Sharpness shows in both,
    so the busy patches set the gain, within bounds that the calm ones set.
    """
    (calm, busy), (wanted_calm, wanted_busy) = own.split(1, dim=1), wanted.split(1, dim=1)
    edges, wanted_edges = busy - _BUSY_NOISE * calm, wanted_busy - _BUSY_NOISE * wanted_calm
    sharper, ratio = wanted_edges / edges.clamp(min=_FLOOR), wanted_calm / calm
    weakened = sharper.clamp(ratio**2, ratio)
    strengthened = sharper.minimum(ratio**2).clamp(1, _MAX_GAIN)
    gain = torch.where(ratio < 1, weakened, strengthened)
    return gain, (wanted_calm**2 - (gain * calm) ** 2).clamp(min=0).sqrt() / _CALM_NOISE
