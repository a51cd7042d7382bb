"""What a mask's values mean, however a tool has saved them."""

import numpy as np
import pytest
from PIL import Image, ImageFilter

from eclad_rapids import InputError
from eclad_rapids.options.shared import MaskOptions
from eclad_rapids.sources.mask_legend import read_legend
from eclad_rapids.sources.masks import MaskFiles
from eclad_rapids.sources.windows import Window, labels_in_window

SIDE = 48
LABELS = np.zeros((2, SIDE, SIDE), np.uint8)  # background, two things, and a rim around the first
LABELS[:, 8:24, 8:24], LABELS[:, 10:22, 10:22], LABELS[1, 30:40, 26:44] = 3, 1, 2
THINGS, RIM, NOTHING = np.isin(LABELS, (1, 2)), LABELS == 3, LABELS > 9
BLACK, RED, GREEN, CREAM = (0, 0, 0), (128, 0, 0), (0, 128, 0), (224, 224, 192)


def drawn(*values, dtype=np.uint8):
    return lambda labels: Image.fromarray(np.array(values, dtype)[labels])


def with_palette(labels):
    picture = drawn(0, 1, 2, 255)(labels)
    picture.putpalette([*BLACK, *RED, 128, 128, 128, *BLACK * 252, *CREAM])
    return picture


def optimised(labels):
    """Each file gets a palette of its own, as from a PNG optimiser."""
    return drawn(BLACK, RED, GREEN, BLACK)(labels).quantize()


def read(folder, draw, suffix="png", **options):
    """Return what the masks mark, and their void."""
    names = [f"{k}.{suffix}" for k in range(len(LABELS))]
    for name, labels in zip(names, LABELS, strict=True):
        draw(labels).save(folder / name)
    files = MaskFiles(folder, names, np.full((2, 2), SIDE), np.array([[0, 0, SIDE, SIDE]] * 2))
    legend = read_legend(folder, MaskOptions(**options), map(files.census, (0, 1)), all_matter=True)
    values = np.stack([files.read(k, (SIDE, SIDE), legend) for k in (0, 1)])
    return [np.isin(values, list(each)) for each in (legend.important, legend.void)]


@pytest.mark.parametrize(
    ("draw", "options", "void"),
    [
        (drawn(0, 1, 2, 255), {}, RIM),
        (drawn(2, 1, 1, 2), {}, NOTHING),
        (drawn(255, 1, 2, 255), {}, NOTHING),
        (drawn(0, 128, 255, 0), {}, NOTHING),
        (drawn(0, 38, 147, 220), {"void": [220]}, RIM),
        (drawn(255, 0, 0, 255), {"important": [0]}, NOTHING),
        (drawn(0, 1, 2, -1, dtype=np.int32), {"suffix": "tif"}, RIM),
        (drawn(0, 255, 255, 0), {"suffix": "jpg"}, NOTHING),
        (with_palette, {}, RIM),
        (optimised, {}, NOTHING),
        (drawn(BLACK, RED, GREEN, CREAM), {}, RIM),
        (drawn(BLACK, RED, GREEN, (0, 0, 128)), {"important": ["#800000", "#008000"]}, NOTHING),
        (drawn((255,) * 3, RED, GREEN, (255,) * 3), {}, NOTHING),
        (drawn((9, 9, 9, 0), (*RED, 100), (*GREEN, 100), (0,) * 4), {}, NOTHING),
        (drawn((0,) * 4, (*BLACK, 255), (*BLACK, 255), (0,) * 4), {}, NOTHING),
    ],
)
def test_the_things_are_marked_and_the_void_is_known(tmp_path, draw, options, void):
    np.testing.assert_array_equal(read(tmp_path, draw, **options), [THINGS, void])


def test_many_classes_with_a_void_are_no_soft_edges(tmp_path):
    tiles = np.arange(144, dtype=np.uint8).reshape(12, 12).repeat(4, 0).repeat(4, 1)
    marked, void = read(tmp_path, lambda labels: Image.fromarray(np.where(labels == 3, 255, tiles)))
    np.testing.assert_array_equal([marked, void], [(tiles > 0) & ~RIM, RIM])


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (drawn(255, 0, 0, 255), {}, "1 fills the edges.*--important 0 or --important 1"),
        (drawn(3, 0, 1, 3), {}, "3 fills the edges.*--important 0,1"),
        (lambda x: drawn(0, 255, 255, 0)(x).filter(ImageFilter.BoxBlur(0.5)), {}, "--mask-type"),
        (drawn(BLACK, RED, GREEN, BLACK), {"suffix": "jpg"}, "without loss"),
        (drawn(BLACK, RED, GREEN, BLACK), {"important": ["red"]}, "colour such as #ff8000"),
        (drawn(BLACK, RED, GREEN, BLACK), {"important": [1]}, "hold 0, #008000, #800000"),
    ],
)
def test_what_the_masks_leave_open_is_asked(tmp_path, draw, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, draw, **options)


def test_a_thing_at_the_edge_does_not_reach_into_the_padding():
    found = labels_in_window(np.ones((2, 2), int), Window(0, 0, 2, 4), (2, 4))
    assert found.tolist() == [[1, 1, 0, 0]] * 2
