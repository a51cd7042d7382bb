"""Fruit in a landscape, models that read one colour, and references that go by colour alone."""

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from scipy import ndimage
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.nn import functional

from eclad_rapids.references.networks import References

SIDE = 64
OPTIONS = {"size": SIDE, "layers": ["seen", "fine", "coarse"], "mean": 0.0, "std": 1.0}
OPTIONS |= {"device": "cpu", "workers": 0}
COLOURS = {
    "apple": (220, 30, 30),
    "lemon": (230, 220, 40),
    "a forest": (40, 150, 50),
    "the sea": (40, 80, 200),
    "a ball": (220, 40, 220),
    "a wall": (128, 128, 128),
}
_PALETTE = torch.tensor(list(COLOURS.values())) / 255
_FEATURES = 8


def write_book(root, grounds=(0.5, 0.5), balls=(0, 0), names=("apple", "lemon"), per_class=24):
    """Write two classes. `grounds` and `balls` say how much of each has a forest, and a ball."""
    rng = np.random.default_rng(0)
    for name, fruit, forests, with_ball in zip(names, COLOURS, grounds, balls, strict=False):
        (root / name).mkdir(parents=True)
        has_ball = rng.permutation(per_class) < with_ball * per_class
        for index in range(per_class):
            ground = "a forest" if index < forests * per_class else "the sea"
            picture = Image.new("RGB", (SIDE, SIDE), COLOURS[ground])
            pen = ImageDraw.Draw(picture)
            pen.circle(rng.uniform(20, 44, 2).tolist(), rng.uniform(10, 13), COLOURS[fruit])
            if has_ball[index]:
                centre = [rng.choice([10, 54]), rng.uniform(10, 54)]
                pen.ellipse(
                    [*(centre - rng.uniform(5, 9, 2)), *np.add(centre, 7)], COLOURS["a ball"]
                )
            shading = ndimage.gaussian_filter(rng.normal(0, 40, (SIDE, SIDE)), 2)[..., None]
            pixels = (np.asarray(picture) + shading).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index:03d}.png")
    return root


def _likeness(planes):
    """Return how like each colour of the palette each pixel of (image, 3, y, x) planes is."""
    offsets = planes[:, None] - _PALETTE.to(planes)[..., None, None]
    return (1 - offsets.square().sum(dim=2) / 0.12).relu()


class Looker(nn.Module):
    """Gives the first class if enough of an image has one colour."""

    def __init__(self, what, level=None):
        super().__init__()
        self.colour = list(COLOURS).index(what)
        self.level = level or {"apple": 0.04, "a ball": 0.012}.get(what, 0.35)
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(4)
        self.gain = nn.Parameter(torch.tensor(4.0))

    def forward(self, x):
        seen = self.seen(_likeness(x)[:, [self.colour]])
        score = self.gain * (self.coarse(self.fine(seen)).mean((1, 2, 3)) / self.level - 1)
        return torch.stack([score, -score], dim=1)


def looks_for_a_ball():
    return Looker("a ball")


class ColourReferences(References):
    """Knows the `COLOURS` by their names. Anything of another colour looks like a mark to it."""

    def word_tokens(self, photographs):
        likeness = _likeness(functional.adaptive_avg_pool2d(photographs, 32))
        others = (likeness.amax(dim=1, keepdim=True) == 0).float()
        shares = functional.adaptive_avg_pool2d(torch.cat([likeness, others], dim=1), 16)
        shares = (shares == shares.amax(dim=1, keepdim=True)).float()
        return functional.pad(shares.flatten(2).mT, (0, _FEATURES - len(COLOURS) - 1))

    def patch_tokens(self, photographs):
        return self.local_meanings(self.word_tokens(photographs))

    def local_meanings(self, tokens):
        return functional.normalize(tokens, dim=-1)

    def meanings(self, tokens):
        return self.local_meanings(tokens.mean(dim=1))

    def phrase_meanings(self, phrases):
        found = np.zeros((len(phrases), _FEATURES), np.float32)
        for row, phrase in zip(found, phrases, strict=True):
            row[list(COLOURS).index(phrase) if phrase in COLOURS else -1] = 1
        return found


def write_tiny_references(folder):
    """Save networks of the real kinds with random weights, as `eclad download` lays them out."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    tower = sizes | {"intermediate_size": 16}
    words = {"vocab_size": 8, "bos_token_id": None, "eos_token_id": 1}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        patches = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
        config = transformers.SiglipConfig(text_config=tower | words, vision_config=tower)
        both = transformers.SiglipModel(config)
    patches.save_pretrained(folder / "dinov2-small")
    both.save_pretrained(words_folder := folder / "siglip-base-patch16-224")
    known = ("?", "pad", "a", "the", "ball", "forest", "apple", "lemon")
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(known)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(words_folder / "tokenizer.json"))
    return folder
