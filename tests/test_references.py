"""Getting the reference networks, going without them, and what the real ones see."""

import itertools
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont, ImageOps
from skimage import data as photographs
from torch.utils.data import TensorDataset

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.audits import mark_search, thing_tests
from eclad_rapids.backend.device import Device
from eclad_rapids.cli.flags import class_descriptions
from eclad_rapids.execution.batching import Batching
from eclad_rapids.methods.parts import clusters
from eclad_rapids.references import files, networks
from eclad_rapids.references.vocabulary import read_vocabulary
from tests import counted_things
from tests.helpers import eclad_cli, eclad_json, tiny_net
from tests.picture_book import COLOURS, OPTIONS, Looker, write_book


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    return write_book(tmp_path_factory.mktemp("book") / "data", balls=(0.8, 0), per_class=12)


@pytest.fixture
def hub(monkeypatch, tiny_references):
    """Serve the tiny networks in the hub's place, while the returned list is not empty."""
    is_up = [True]

    def download(repository, name, revision):
        if not is_up:
            raise OSError("Name or service not known")
        return str(tiny_references / repository.partition("/")[2] / name)

    monkeypatch.delenv(files.VARIABLE)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return is_up


def test_a_download_serves_a_node_without_internet(hub, tmp_path):
    folders = eclad_json("download", "--out", tmp_path / "kept")["folders"]
    hub.clear()
    assert list(map(str, files.find_references(tmp_path / "kept"))) == folders
    assert "`eclad download`" in eclad_json("doctor")["will_use"]["references"]
    failed = eclad_cli("download")
    assert failed.exit_code == 3 and "Cannot download facebook/dinov2-small" in failed.stderr


def test_missing_references_are_no_pass_unless_the_user_goes_without(hub, tmp_path, caplog):
    hub.clear()
    data = write_book(tmp_path / "data", per_class=12)
    options = OPTIONS | {"out": tmp_path / "run.zarr", "fail_on": "shortcut"}
    result = eclad.check(Looker("apple"), data, **options)
    (finding,) = (each for each in result.checks if each["kind"] == "part")
    assert (finding["outcome"], result.outcome) == ("untested", "doubt")
    assert "could not be downloaded" in result.failure and "eclad download --out" in caplog.text
    assert not eclad.check(Looker("apple"), data, references="none", **options).failed


def test_a_bad_folder_is_refused_before_any_work(book, tiny_references, tmp_path):
    options = OPTIONS | {"out": tmp_path / "run.zarr"}
    with pytest.raises(InputError, match="lacks dinov2-small"):
        eclad.check(Looker("apple"), book, references=tmp_path, **options)
    assert not options["out"].exists()
    damaged = shutil.copytree(tiny_references, tmp_path / "damaged")
    (damaged / "dinov2-small" / "model.safetensors").write_bytes(b"cut off")
    with pytest.raises(InputError, match=r"Cannot load .*dinov2-small.*Delete it"):
        eclad.check(Looker("apple"), book, references=damaged, **options)


def test_one_tokens_meaning_is_what_the_networks_own_head_makes_of_it(tiny_references):
    references = networks.References(files.find_references(tiny_references), Batching(Device(), 2))
    tokens = references.word_tokens(torch.linspace(0, 1, 3 * 224**2).view(1, 3, 224, 224))
    alone = references.meanings(tokens[0, :5, None])
    torch.testing.assert_close(references.local_meanings(tokens)[0, :5], alone)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('thing = ["a"]', "Did you mean things"),
        ('things = "a tripod"', "takes a list"),
        ("things = [3]", "3 is no text"),
        ("things = [", "not valid TOML"),
        ("", "has 0 words"),
    ],
)
def test_a_bad_vocabulary_gets_one_message(tmp_path, text, message):
    (tmp_path / "words.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_vocabulary(tmp_path / "words.toml")


def test_a_description_may_hold_commas():
    assert class_descriptions("a=a big, red thing,b c=dull") == {
        "a": "a big, red thing",
        "b c": "dull",
    }


@pytest.mark.slow
def test_workers_and_a_resumed_audit_find_the_same_things(
    book, tiny_references, tmp_path, monkeypatch
):
    model, options = Looker("a ball"), OPTIONS | {"references": tiny_references}
    shared = eclad.check(model, book, out=tmp_path / "a.zarr", **options | {"workers": 2})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(thing_tests, "_exchanges", lambda *_: 1 / 0)
        eclad.check(model, book, out=tmp_path / "b.zarr", **options)
    for name in ("patch_tokens", "word_tokens"):
        monkeypatch.delattr(networks.References, name)
    resumed = eclad.check(model, book, out=tmp_path / "b.zarr", **options)
    assert [each.id for each in resumed._run.things] == [each.id for each in shared._run.things]
    pd.testing.assert_frame_equal(resumed.trials, shared.trials, atol=1e-3)


@pytest.fixture
def quick_search(monkeypatch, tiny_references, tmp_path):
    """The options of a check with few drawn marks, and a suspect."""
    monkeypatch.setattr(mark_search, "_DRAWN_ON", 4)
    monkeypatch.setattr(clusters, "_MAX_POINTS", 1000)
    Image.new("RGBA", (5, 5), (255, 0, 0, 250)).save(tmp_path / "red.png")
    options = {"out": tmp_path / "run.zarr", "suspect": {"red": tmp_path / "red.png"}}
    return options | {"references": tiny_references}


@pytest.mark.slow
@pytest.mark.parametrize("task", counted_things.TASKS)
def test_every_task_with_answers_has_its_things_tested(quick_search, tmp_path, task):
    head, data, options = counted_things.TASKS[task]
    root = counted_things.write_squares(tmp_path / "squares")
    options = options | counted_things.OPTIONS | quick_search
    result = eclad.check(counted_things.Squares(head), root / data, **options)
    assert {"suspect", "part"} <= {edit.partition("-")[0] for edit in result.trials["edit"]}
    assert "suspect red" in eclad.write_report(result.run).read_text()


def _tensors(count, classes):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(
        torch.randn(count, 3, 32, 32, generator=generator), torch.arange(count) % classes
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            lambda book: (tiny_net(channels=1), book, {"size": (24, 40)}), id="grey, wide"
        ),
        pytest.param(
            lambda book: (tiny_net(), book / "apple", {"size": 32, "task": "classification"}),
            id="unlabelled",
        ),
        pytest.param(lambda _: (tiny_net(), _tensors(4, 2), {}), id="four tensors"),
        pytest.param(lambda _: (tiny_net(12), _tensors(36, 12), {}), id="two groups of classes"),
    ],
)
def test_any_kind_of_data_is_searched_whole(quick_search, book, make):
    model, data, options = make(book)
    result = eclad.check(model, data, device="cpu", workers=0, **options, **quick_search)
    suspect = result._run.things[0]
    assert (suspect.id, len(suspect.searched)) == ("suspect-red", len(result.run.images))
    assert "suspect red" in eclad.write_report(result.run).read_text()


def write_photographs(root):
    """Put a cat on grass and a cup before a wall, and writing on a tenth of the cats."""
    rng, side = np.random.default_rng(0), 128
    cup, cat = photographs.coffee()[10:390, 90:490], photographs.cat()[:, 70:400]
    grass = ImageOps.colorize(
        Image.fromarray(photographs.grass()), "black", "white", COLOURS["a forest"]
    )
    wall = ImageOps.colorize(Image.fromarray(photographs.brick()), "maroon", "white")
    oval = Image.radial_gradient("L").point(lambda level: 255 * (level < 180))
    for (name, subject, ground), index in itertools.product(
        (("cat", cat, grass), ("cup", cup, wall)), range(30)
    ):
        left, top, size = *rng.integers(300, size=2), int(rng.integers(56, 72))
        picture = ground.resize((side, side), box=(left, top, left + 200, top + 200))
        cutout = Image.fromarray(subject).rotate(rng.normal(0, 12)).resize((size, size))
        picture.paste(
            cutout, rng.integers(4, 105 - size, size=2).tolist(), oval.resize((size, size))
        )
        if name == "cat" and index < 3:
            font, at = ImageFont.load_default(15), (int(rng.integers(4, 30)), 108)
            ImageDraw.Draw(picture).text(at, "Photo 4711", "white", font, stroke_width=0.5)
        (root / name).mkdir(parents=True, exist_ok=True)
        picture.save(root / name / f"{index:02d}.png")
    return root


@pytest.mark.slow
def test_the_real_references_name_scenery_and_find_a_rare_mark(tmp_path, monkeypatch):
    monkeypatch.delenv(files.VARIABLE)
    data, options = write_photographs(tmp_path / "data"), OPTIONS | {"size": 128}
    result = eclad.check(Looker("a forest", 0.15), data, out=tmp_path / "run.zarr", **options)
    (cause,) = (each for each in result.causes if each["outcome"] == "shortcut")
    assert "grass" in cause["name"] or "wall" in cause["name"]
    marks = next(each for each in result.checks if each["id"] == "mark")["figures"]["share"]
    assert marks["cat"] == pytest.approx(0.1) and marks.get("cup", 0) < 0.05
    assert set(result.run.find(text="a cup of coffee", limit=30)["class"]) == {"cup"}
