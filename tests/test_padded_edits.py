"""Edits keep to the images, where a run pads them."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import eclad_rapids as eclad
from eclad_rapids.audits.pictures import draw_pair
from eclad_rapids.experiments.edit import FRAME, frame_mask
from eclad_rapids.experiments.editors import editor, with_outlines
from eclad_rapids.experiments.padding import edited_without_padding, is_padding
from eclad_rapids.experiments.trials import images_by_role, pair_table
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.models.network import Network
from eclad_rapids.runs.things import GRID
from tests.test_own_preprocessing import red_finder, write_spots

SHAPES = [(160, 224), (224, 160), (160, 160)]
PADDINGS = is_padding(torch.tensor(SHAPES), (224, 224))


@pytest.mark.parametrize("key", [FRAME, "concept"])
def test_what_an_edit_leaves_alone_stays_exactly(key):
    rng = np.random.default_rng(0)
    images = torch.tensor(rng.integers(0, 256, (2, 40, 23, 31, 3), np.uint8))
    extents = torch.tensor(rng.integers(1, (24, 32), (2, 40, 2)))
    made = edited_without_padding(key, lambda x: [*x.repeat_interleave(2, 0)], images, extents)
    assert torch.equal(torch.stack(made), images.repeat_interleave(2, 0))


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """A check on images of three shapes, its worker, and which pixels the model got as padding."""
    root, filled, workers = tmp_path_factory.mktemp("padded"), [], []
    data, logits, start = (
        write_spots(root / "spots", SHAPES),
        Network.logits,
        ExperimentWorker.__init__,
    )
    for k in range(24):
        picture = Image.open(data / f"{k % 3}.png").point(lambda level, k=k: level - k)
        (picture if k % 2 else picture.convert("L")).save(data / f"more-{k:02}.png")

    def noting_padding(network, pixels):
        filled.extend((pixels == torch.tensor([124, 116, 104])).all(dim=3))
        return logits(network, pixels)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Network, "logits", noting_padding)
        patch.setattr(ExperimentWorker, "__init__", lambda *x: workers.append(x[0]) or start(*x))
        run = eclad.check(red_finder(), data, class_map={"red": 1}, out=root / "r.zarr").run
    return run, workers[-1], filled


@pytest.mark.slow
def test_a_check_neither_edits_nor_pastes_padding(checked):
    run, _, filled = checked
    assert len(filled) > 100
    assert all((each == PADDINGS).all(dim=(1, 2)).any() for each in filled)
    assert eclad.write_report(run).is_file()


@pytest.mark.slow
@pytest.mark.parametrize("edit", [FRAME, f"colour after {FRAME}"])
def test_the_frame_is_that_of_each_image(checked, edit):
    """The first three images have the three shapes."""
    pairs = pair_table(edit=edit, image=[0, 1, 2], donor=[1, 2, 0], image_sham=0, donor_sham=0)
    roles = images_by_role(pairs).T
    levels = torch.tensor([0.0, 100, 0, 100])[:, None, None, None]
    images = levels.where(~PADDINGS[roles], 255)[..., None].expand(-1, -1, -1, -1, 3)
    made = editor(checked[1], pairs)(images, slice(3))
    for role in (0, 1):
        for pixels, image in zip(made[2 * role][..., 0], roles[role], strict=True):
            height, width = SHAPES[image]
            frame, change = frame_mask(height, width), (pixels - 100 * role).abs().numpy()
            is_sure = ndimage.minimum_filter(frame, 5) == ndimage.maximum_filter(frame, 5)
            own = change[:height, :width]
            np.testing.assert_allclose(own[is_sure], 100 * frame[is_sure], atol=1e-3)
            assert (pixels[PADDINGS[image]] == 255).all()


@pytest.mark.slow
def test_the_pictured_frame_is_that_of_the_image(checked):
    mask = draw_pair(checked[1], pair_table(edit=FRAME, image=[0], donor=1))["mask"]
    np.testing.assert_array_equal(mask, np.pad(frame_mask(160, 224), ((0, 64), (0, 0))))


@pytest.mark.slow
def test_a_thing_is_not_lost_in_its_donors_padding(checked):
    outlines = np.zeros((4, 1, GRID, GRID), bool)
    outlines[0, :, 2 : GRID // 4, -GRID // 4 :] = True  # Image 1 is padded there.
    pairs = pair_table(edit="thing", image=[0], donor=1, image_sham=0, donor_sham=1)
    pairs = with_outlines(pairs, *np.packbits(outlines.reshape(4, 1, -1), axis=2))
    images = torch.tensor([100.0, 0, 100, 0])[:, None, None, None, None].expand(-1, 1, 224, 224, 3)
    pasted = editor(checked[1], pairs)(images, slice(1))[2]
    assert (pasted > 50).float().mean() >= outlines[0].mean()
