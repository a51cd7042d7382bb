"""`--jpeg-decoder device` against Pillow. Without a GPU, the same calls decode on the CPU."""

from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from torchcodec import decoders

from eclad_rapids import InputError
from eclad_rapids.backend.device import open_device
from eclad_rapids.sources.device_decoding import DeviceDecoder
from eclad_rapids.sources.factory import open_source
from eclad_rapids.sources.preprocessing import Preprocessing
from tests.helpers import assert_same_result, patch_image, red_detector, write_patches
from tests.simulated_gpu import REAL_AND_SIMULATED

PLAIN = ("grey.jpg", "large.jpg", "progressive.jpg", "small.jpg", "tall.jpg")


@pytest.fixture(params=["cpu", *REAL_AND_SIMULATED])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def assorted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assorted") / "all"
    folder.mkdir()
    picture = Image.fromarray(patch_image(np.random.default_rng(0), red=True, size=96))
    turned = Image.Exif()
    turned[274] = 6
    picture.save(folder / "large.jpg")
    picture.save(folder / "progressive.jpg", progressive=True)
    picture.resize((24, 24)).save(folder / "small.jpg", subsampling=0)
    picture.resize((50, 121)).save(folder / "tall.jpg")
    picture.convert("L").save(folder / "grey.jpg")
    picture.convert("CMYK").save(folder / "cmyk.jpg")
    picture.save(folder / "rgb.jpg", keep_rgb=True)
    picture.resize((50, 70)).save(folder / "turned.jpg", exif=turned)
    picture.save(folder / "png.jpg", "PNG")
    Image.fromarray(np.asarray(picture.convert("L")).astype(np.uint16) * 251).save(
        folder / "deep.png"
    )
    return open_source(folder.parent, None)


@pytest.fixture
def jpegs(tmp_path):
    root = write_patches(tmp_path / "jpegs", per_class=40)
    for path in list(root.rglob("*.png")):
        Image.open(path).save(path.with_suffix(".jpg"), subsampling=0)
        path.unlink()
    return root


def replace_decoder(monkeypatch, change):
    """Gives the list of all contents that reach the decoder."""
    original, seen = decoders.decode_jpeg, []

    def decode(contents, **options):
        seen.extend(contents)
        return [change(picture) for picture in original(contents, **options)]

    monkeypatch.setattr(decoders, "decode_jpeg", decode)
    return seen


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({"size": (32, 48)}, PLAIN),
        ({"size": (96, 96), "interpolation": "bicubic", "crop": 0.875}, PLAIN),
        ({"size": (40, 40), "mean": (0.5,), "std": (0.5,)}, ["grey.jpg"]),
    ],
)
def test_every_kind_of_file_comes_out_as_from_pillow(
    assorted, kind, monkeypatch, caplog, options, taken
):
    images = assorted.prepared_by(Preprocessing(**options), None)
    seen, indices = replace_decoder(monkeypatch, lambda picture: picture), range(len(images))
    with closing(open_device(kind)) as device:
        found, wanted = (r.read_many(indices, device) for r in (DeviceDecoder(images), images))
    assert sorted(seen) == sorted((images.root / "all" / name).read_bytes() for name in taken)
    assert found.pixels.device.type == device.torch.type
    assert [message.startswith("Pillow decoded the files") for message in caplog.messages] == [True]
    for field in ("digests", "sizes", "windows"):
        np.testing.assert_array_equal(getattr(found, field), getattr(wanted, field))
    differences = (found.pixels.cpu() - wanted.pixels).abs().mean(dim=(1, 2, 3))
    assert differences.max() < (4 if found.pixels.is_cuda else 0.5)


@pytest.mark.slow_after(1)
def test_a_run_finds_the_same_concepts(extract, jpegs, kind, monkeypatch):
    options = {"model": red_detector(), "data": jpegs, "layers": ["2"], "n_concepts": 3}
    expected, seen = extract(**options), replace_decoder(monkeypatch, lambda picture: picture)
    run = extract(**options, jpeg_decoder="device", device=kind, workers=0, batch_size=16)
    assert (len(seen), run.settings["jpeg_decoder"]) == (80, "device")
    assert "decoder" not in [fallback["kind"] for fallback in run.fallbacks]
    assert (run.read("labels") == expected.read("labels")).mean() > 0.99
    assert run.attributes["data"] == expected.attributes["data"]


def out_of_memory(picture):
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(lambda picture: picture.flip(0), "levels from"), (out_of_memory, "no room")],
)
@pytest.mark.slow_after(1)
def test_a_faulty_decoder_steps_aside(extract, jpegs, monkeypatch, caplog, fault, cause):
    expected = extract(data=jpegs)
    replace_decoder(monkeypatch, fault)
    run = extract(data=jpegs, jpeg_decoder="device")
    assert_same_result(run, expected)
    (warning,) = (message for message in caplog.messages if "Using Pillow" in message)
    assert cause in warning
    assert run.fallbacks == [{"kind": "decoder", "message": warning}]


@pytest.mark.slow_after(1)
def test_one_refused_file_goes_to_pillow_alone(extract, jpegs, kind, monkeypatch):
    original, taken = decoders.decode_jpeg, set()
    refused = (jpegs / "plain" / "003.jpg").read_bytes()

    def choosy(contents, **options):
        if refused in contents:
            raise RuntimeError("unsupported subsampling")
        taken.update(contents)
        return original(contents, **options)

    monkeypatch.setattr(decoders, "decode_jpeg", choosy)
    run = extract(data=jpegs, jpeg_decoder="device", device=kind)
    (message,) = (f["message"] for f in run.fallbacks if f["kind"] == "decoder")
    assert "refused plain/003.jpg (unsupported subsampling)" in message
    assert len(taken) == 79


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: whole[:-40],
        lambda whole: whole.replace(b"\xff\xc4\x00\x1f\x00", b"\xff\xc4\x00\x1f\x77"),
    ],
    ids=["cut short", "bad table"],
)
def test_a_damaged_file_is_named(extract, jpegs, kind, damage):
    path = jpegs / "red" / "039.jpg"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"Cannot read the image .*039\.jpg"):
        extract(data=jpegs, jpeg_decoder="device", device=kind, workers=0)


def test_what_it_cannot_do_is_refused(extract, jpegs, patches, monkeypatch):
    def own(picture):
        return torch.tensor(np.array(picture)).permute(2, 0, 1) / 255

    for options, cause in [
        ({"data": patches}, "the data has none"),
        ({"interpolation": "lanczos"}, "cannot resize with --interpolation lanczos"),
        ({"transform": own, "size": None}, "`transform`"),
        ({"method": "ace"}, "no effect on --method ace"),
    ]:
        with pytest.raises(InputError, match=cause):
            extract(**{"data": jpegs, "jpeg_decoder": "device", **options})
    monkeypatch.setattr("eclad_rapids.sources.device_decoding._torchcodec_release", lambda: (0, 16))
    with pytest.raises(InputError, match=r"needs TorchCodec 0\.17"):
        extract(data=jpegs, jpeg_decoder="device")
    monkeypatch.setattr("eclad_rapids.sources.device_decoding.find_spec", lambda name: None)
    with pytest.raises(InputError, match="needs TorchCodec"):
        extract(data=jpegs, jpeg_decoder="device")
