"""Edits, outlines and measures keep to the images, where a run pads them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage

import eclad_rapids as eclad
from eclad_rapids.audits import class_tests, mark_search, thing_search
from eclad_rapids.audits.evidence_outside import _above_noise
from eclad_rapids.audits.image_group import ImageGroup
from eclad_rapids.audits.pictures import draw_pair
from eclad_rapids.experiments.edit import FRAME, frame_mask
from eclad_rapids.experiments.editors import editor, with_outlines
from eclad_rapids.experiments.signs import measure_signs
from eclad_rapids.experiments.trials import images_by_role, pair_table
from eclad_rapids.experiments.worker import ExperimentWorker
from eclad_rapids.methods.evidence.engine import Engine
from eclad_rapids.methods.evidence.outlines import Outliner
from eclad_rapids.methods.parts import finder
from eclad_rapids.methods.parts.hypotheses import Parts
from eclad_rapids.models.network import Network
from eclad_rapids.runs.things import GRID
from eclad_rapids.sources.padding import extents_of, is_padding, mirrored, shrunk, stretched
from eclad_rapids.sources.preprocessing import Preprocessing
from eclad_rapids.sources.twins import looks_of
from tests.test_own_preprocessing import red_finder, write_spots

SHAPES = [(160, 224), (224, 160), (160, 160)]
PADDINGS = is_padding(torch.tensor([(*shape, 0, 0) for shape in SHAPES]), (224, 224))


def padded(images, extents):
    return images.masked_fill(is_padding(extents, images.shape[-3:-1])[..., None], 0)


@pytest.mark.parametrize("is_centred", [False, True])
def test_stretching_and_mirroring_agree_with_plain_ones(is_centred):
    rng = np.random.default_rng(0)
    sides = rng.integers(1, (24, 32), (40, 2))
    extents = torch.tensor(np.c_[sides, ((23, 31) - sides) // 2 * is_centred])
    used = Preprocessing(fill=(0, 0, 0), is_letterbox=is_centred)
    images = padded(torch.tensor(rng.integers(1, 256, (40, 23, 31, 3), np.uint8)), extents)
    assert torch.equal(extents_of(images, used), extents)
    assert torch.equal(padded(shrunk(stretched(images, extents), extents), extents), images)
    for image, found, (height, width, top, left) in zip(
        images, mirrored(images, extents), extents.tolist(), strict=True
    ):
        edges = (top, 23 - height - top), (left, 31 - width - left), (0, 0)
        own = image[top : top + height, left : left + width]
        np.testing.assert_array_equal(found, np.pad(own, edges, "symmetric"))


def test_padding_makes_no_twins_and_is_no_part_of_the_brightness():
    noise = torch.randn(2, 64, 64, 3, generator=torch.Generator().manual_seed(0))
    images = padded(200 + 5 * noise, torch.tensor([[40, 64, 0, 0]] * 2))
    assert np.corrcoef(looks_of(images)["signature"])[0, 1] > 0.95
    found = looks_of(images, Preprocessing(fill=(0, 0, 0)))
    assert np.corrcoef(found["signature"])[0, 1] < 0.2
    np.testing.assert_allclose(found["brightness"], 200, atol=0.5)


def test_padding_is_neither_evidence_nor_its_noise():
    values = np.zeros((20, 50))
    values[:, :20], values[5, 5], values[5, 40] = 3, 10, 10
    found = _above_noise(values, (slice(20), slice(20)))
    assert found[5, 5] == found.sum() == 7


def write_three_shapes(root):
    data = write_spots(root / "spots", SHAPES)
    for k in range(24):
        picture = Image.open(data / f"{k % 3}.png").point(lambda level, k=k: level - k)
        (picture if k % 2 else picture.convert("L")).save(data / f"more-{k:02}.png")
    return data


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """A check on images of three shapes, its worker, and which pixels the model got as padding."""
    root, filled, workers = tmp_path_factory.mktemp("padded"), [], []
    data, logits, start = write_three_shapes(root), Network.logits, ExperimentWorker.__init__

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
def test_what_touches_the_padding_is_at_the_edge(checked, monkeypatch):
    worker, patches = checked[1], np.zeros((3, 224, 224), bool)
    for patch, (height, width) in zip(patches, SHAPES, strict=True):
        patch[height - 6 : height, width - 60 : width - 50] = True
    monkeypatch.setattr(worker, "masks", lambda _: patches)
    pairs = pair_table(edit="concept", image=[0, 1, 2], donor=[1, 2, 0])
    assert measure_signs(worker, pairs)["at_edge"] == 1
    monkeypatch.setattr(class_tests, "union_of", lambda mask, _: mask)
    monkeypatch.setattr(worker, "regions", patches.__getitem__)
    assert class_tests._frame_shares(worker, 0, np.arange(3), [0])[:, 0].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_the_references_see_no_edge_of_padding(checked):
    """The images' own edges are all grey, and the padding is brown."""
    photographs = ImageGroup.photographs_of(SimpleNamespace(worker=checked[1]), np.arange(3))
    assert torch.allclose(photographs[..., -1, -1], torch.tensor(90 / 255))


@pytest.mark.slow
def test_a_sham_covers_as_much_of_the_image_as_its_concept(checked):
    worker = checked[1]
    pairs = pair_table(edit="concept", image=0, donor=worker.draw.partners[-1], turn=range(20))
    own, moved, _ = (worker.places(pairs)(slice(20)) & ~PADDINGS[0]).sum(dim=(2, 3)).T
    assert own.all() and torch.equal(own, moved)


@pytest.mark.slow
def test_a_thing_is_not_lost_in_its_donors_padding(checked):
    outlines = np.zeros((4, 1, GRID, GRID), bool)
    outlines[0, :, 2 : GRID // 4, -GRID // 4 :] = True  # Image 1 is padded there.
    pairs = pair_table(edit="thing", image=[0], donor=1, image_sham=0, donor_sham=1)
    pairs = with_outlines(pairs, *np.packbits(outlines.reshape(4, 1, -1), axis=2))
    images = torch.tensor([100.0, 0, 100, 0])[:, None, None, None, None].expand(-1, 1, 224, 224, 3)
    pasted = editor(checked[1], pairs)(images, slice(1))[2]
    assert (pasted > 50).float().mean() >= outlines[0].mean()


@pytest.mark.slow
def test_a_large_thing_is_outlined_as_it_is_without_padding(checked):
    """Faint evidence lies on all of the image, as in a real detector."""
    plan, device = checked[1].plan, checked[1].device
    pixels = torch.rand(1, 224, 224, 3, generator=torch.Generator().manual_seed(0)) * 255
    raw, thing = torch.full((1, 224, 224), 0.2), (0, slice(40, 160), slice(20, 80))
    raw[thing], raw[..., 128:], pixels[:, :, 128:] = 1, 0, torch.tensor(plan.preprocessing.fill)
    plain = Outliner((224, 128), 16, device).outline(raw[..., :128], pixels[:, :, :128])
    engine = SimpleNamespace(plan=plan, _outliner=Outliner((224, 224), 16, device))
    found = Engine._outlined(engine, raw, pixels)[1]
    assert plain[thing].float().mean() > 0.9 and not found[..., 128:].any()
    assert (found[..., :128] == plain).float().mean() > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("method", ["evidence", "eclad"])
def test_padding_is_no_area_outside_the_masks(tmp_path, method):
    data = write_spots(tmp_path / "spots", SHAPES)
    (masks := tmp_path / "marked").mkdir()
    shares = []
    for file in data.iterdir():
        is_red = np.asarray(Image.open(file))[..., 0] > 200
        Image.fromarray(is_red).save(masks / file.name)
        shares.append(1 - is_red.mean())
    (table := tmp_path / "labels.csv").write_text(
        "path,label\n" + "".join(f"spots/{k}.png,red\n" for k in range(3))
    )
    options = {"class_map": {"red": 1}, "method": method, "out": tmp_path / "r.zarr"}
    run = eclad.extract(red_finder(), table, test_concepts=False, **options)
    found = eclad.audit(run, masks, model=red_finder(), margin=0).shortcuts
    assert found["area_outside"].tolist() == pytest.approx([np.mean(shares)], abs=1e-4)


@pytest.mark.slow
def test_no_part_or_mark_lies_in_the_padding(tmp_path, monkeypatch, tiny_references, device_name):
    """The finder is made to see a mark everywhere."""
    found, found_masks = [], finder.found_masks
    monkeypatch.setattr(finder, "FOUND_FROM", 0)
    monkeypatch.setattr(finder, "found_masks", lambda *x: found_masks(*x) | True)
    for module in (thing_search, mark_search):
        monkeypatch.setattr(module, "Parts", lambda *x: found.append(Parts(*x)) or found[-1])
    options = {"class_map": {"red": 1}, "references": tiny_references, "device": device_name}
    data = write_three_shapes(tmp_path)
    eclad.check(red_finder(), data, out=tmp_path / "r.zarr", workers=0, **options)
    parts, marks = found
    cells = (parts.labels < parts.count).sum(axis=(1, 2))
    assert set(cells) == {GRID * 46, 46 * 46}  # 160 of 224 pixels are 46 cells.
    np.testing.assert_array_equal(marks.labels == marks.count, parts.labels == parts.count)
