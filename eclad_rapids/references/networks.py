"""Running the reference networks: DINOv2 (Oquab et al., 2023) and SigLIP (Zhai et al., 2023)."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from eclad_rapids._progress import log, track
from eclad_rapids.backend.constants import constant
from eclad_rapids.errors import InputError, first_line
from eclad_rapids.execution.batching import Batching, retry_on_out_of_memory
from eclad_rapids.execution.journal import Journal
from eclad_rapids.references.files import HOW_TO_GET, ReferenceFiles

SIDE = 224
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SENTENCE, _TOKENS = "a photo with {}.", 64
_SENTENCES_AT_ONCE = 32


def as_photographs(pixels: torch.Tensor, side: int = SIDE) -> torch.Tensor:
    """Turn a model's (image, y, x, channel) pixels into square (image, 3, y, x) ones, 0 to 1."""
    planes = pixels.permute(0, 3, 1, 2).float()
    low = planes.amin(dim=(1, 2, 3), keepdim=True).clamp(max=0)
    high = planes.amax(dim=(1, 2, 3), keepdim=True).clamp(min=255)
    planes = (planes - low) / (high - low)
    resized = functional.interpolate(planes, (side, side), mode="bilinear", antialias=True)
    return resized.expand(-1, 3, -1, -1)


def means_within(values: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
    """Average (image, patch, feature) values within each of some (image, region, y, x) masks."""
    side = round(values.shape[1] ** 0.5)
    weights = functional.interpolate(masks.float(), (side, side), mode="area").flatten(2)
    return functional.normalize(weights, p=1, dim=2) @ values


class References:
    """Runs the networks on one device, and loads each when it is first needed.

    A *meaning* is a vector of length 1, whose product with a phrase's says how well that fits.
    """

    def __init__(self, files: ReferenceFiles, batching: Batching) -> None:
        self._files, self.batching = files, batching

    def _load(self, kind: str, folder: Path) -> Any:
        import transformers

        verbosity = transformers.logging.get_verbosity()
        has_bar = transformers.logging.is_progress_bar_enabled()
        transformers.logging.set_verbosity_error()  # It would list the other tower's weights.
        transformers.logging.disable_progress_bar()
        try:
            module = getattr(transformers, kind).from_pretrained(folder, use_safetensors=True)
        except Exception as error:
            raise _damaged(folder, error) from error
        finally:
            transformers.logging.set_verbosity(verbosity)
            if has_bar:
                transformers.logging.enable_progress_bar()
        return module.eval().requires_grad_(False).to(self.batching.device.torch)

    @cached_property
    def _patches(self) -> Any:
        return self._load("Dinov2Model", self._files.patches)

    @cached_property
    def _vision(self) -> Any:
        return self._load("SiglipVisionModel", self._files.words)

    @retry_on_out_of_memory
    def patch_tokens(self, photographs: torch.Tensor) -> torch.Tensor:
        """Return DINOv2's (image, patch, feature) tokens, each of length 1."""
        mean, std = constant(torch.tensor, photographs.device, (_MEAN, _STD))[..., None, None]
        batches = photographs.split(self.batching.batch_size)
        found = [self._patches((batch - mean) / std).last_hidden_state[:, 1:] for batch in batches]
        return functional.normalize(torch.cat(found), dim=2)

    @retry_on_out_of_memory
    def word_tokens(self, photographs: torch.Tensor) -> torch.Tensor:
        """Return SigLIP's (image, patch, feature) tokens."""
        batches = (2 * batch - 1 for batch in photographs.split(self.batching.batch_size))
        found = (self._vision(batch, interpolate_pos_encoding=True) for batch in batches)
        return torch.cat([each.last_hidden_state for each in found])

    def meanings(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the meaning of each whole image, from its `word_tokens`."""
        return functional.normalize(self._vision.head(tokens), dim=1)

    def local_meanings(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the meaning of each token alone, or of a mean of tokens.

        SigLIP pools its tokens by attention. Skipping that gives a region's meaning without
        another pass, as MaskCLIP (Zhou et al., 2022) does for CLIP.
        """
        head, width = self._vision.head, tokens.shape[-1]
        attention = head.attention
        of_values = attention.in_proj_weight[-width:], attention.in_proj_bias[-width:]
        pooled = attention.out_proj(functional.linear(tokens, *of_values))
        return functional.normalize(pooled + head.mlp(head.layernorm(pooled)), dim=-1)

    def phrase_meanings(self, phrases: Sequence[str]) -> np.ndarray:
        """Return (phrase, feature) meanings. They are slow on a CPU, so they stay in a cache."""
        from huggingface_hub import constants

        cache = Journal(Path(constants.HF_ASSETS_CACHE, "eclad-rapids"))
        key = json.dumps([self._files.fingerprint, _SENTENCE, list(phrases)])
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        if name in cache and (record := cache.get(name)) is not None:
            return record["meanings"]
        found = self._read(phrases)
        try:
            cache.save(name, {"meanings": found})
        except (OSError, InputError) as error:
            log.warning("The next check must read its words again: %s.", first_line(error))
        return found

    def _read(self, phrases: Sequence[str]) -> np.ndarray:
        from tokenizers import Tokenizer

        try:
            tokenizer = Tokenizer.from_file(str(self._files.words / "tokenizer.json"))
        except Exception as error:
            raise _damaged(self._files.words, error) from error
        tokenizer.enable_truncation(_TOKENS)
        tokenizer.enable_padding(length=_TOKENS, pad_id=1)
        encoded = tokenizer.encode_batch([_SENTENCE.format(each).lower() for each in phrases])
        batches = torch.tensor([each.ids for each in encoded]).split(_SENTENCES_AT_ONCE)
        device = self.batching.device
        with device.computing():
            tower = self._load("SiglipTextModel", self._files.words)
            steps = track(batches, "Reading words", len(batches)) if batches[1:] else batches
            found = torch.cat([tower(device.send(batch)).pooler_output for batch in steps])
            found = functional.normalize(found, dim=1)
        return device.download({0: found})[0]


def _damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"Cannot load {folder}: {first_line(error)}. Delete it. {HOW_TO_GET}")
