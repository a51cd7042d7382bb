"""A thing that the user suspects is found, tested with a sham, and kept as a lasting test."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

import eclad_rapids as eclad
from eclad_rapids import InputError
from tests import picture_book
from tests.helpers import eclad_cli
from tests.picture_book import COLOURS, OPTIONS, Looker, write_book

EDITS = f"""
from PIL import ImageDraw

def ball(picture):
    ImageDraw.Draw(picture).circle((10, 50), 8, {COLOURS["a ball"]})
    return picture

def shrunk(picture):
    return picture.resize((3, 3))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Images, and the ball in each of a suspect's three forms."""
    root = tmp_path_factory.mktemp("suspects")
    data = write_book(root / "data", balls=(5 / 6, 1 / 12))
    overlay = Image.new("RGBA", (18, 18))
    ImageDraw.Draw(overlay).circle((9, 9), 8, COLOURS["a ball"])
    overlay.save(root / "ball.png")
    overlay.convert("RGB").save(root / "opaque.png")
    (root / "edits.py").write_text(EDITS)
    (root / "few" / "apple").mkdir(parents=True)
    for file in sorted(data.glob("apple/*"))[:6]:
        mask = abs(np.asarray(Image.open(file)) - np.array(COLOURS["a ball"])).max(axis=2) < 40
        Image.fromarray(mask).save(root / "few" / "apple" / file.name)
    return root


def finding(result):
    return next(each for each in result.checks if each["kind"] == "suspect")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["ball.png", "few", "edits.py:ball"])
def test_each_form_is_found_and_leads_the_cause(folder, by_colour, tmp_path, form):
    options = by_colour | {"suspect": {"my ball": f"{folder}/{form}"}}
    result = eclad.check(Looker("a ball"), folder / "data", out=tmp_path / "bad.zarr", **options)
    (cause,) = (each for each in result.causes if each["outcome"] == "shortcut")
    assert (cause["id"], cause["name"]) == ("suspect-my-ball", "my ball")
    assert cause["share"] == pytest.approx({"apple": 5 / 6, "lemon": 1 / 12}, abs=0.05)
    assert cause["flips"] > 0.8 and cause["sham_flips"] < 0.2
    sound = eclad.check(Looker("apple"), folder / "data", out=tmp_path / "good.zarr", **options)
    assert finding(sound)["outcome"] in ("none-found", "note")  # It may cover a bit of the apple.


def test_a_policy_keeps_a_suspect_but_a_store_runs_no_code(folder, tmp_path, caplog):
    (policy := folder / "policy.toml").write_text(
        'fail_on = ["suspect-ball"]\n[suspects]\nball = "edits.py:ball"'
    )
    model, out = Looker("apple"), tmp_path / "run.zarr"
    first = eclad.check(model, folder / "data", out=out, policy=policy, **OPTIONS)
    assert finding(first)["outcome"] == "none-found"
    assert str(folder) not in eclad.write_report(first.run).read_text()
    again = eclad.audit(out, model=model, seeds=0)
    assert finding(again)["outcome"] == "untested" and again.failed
    assert "never allowed to run code" in caplog.text
    with pytest.raises(InputError, match="fails on suspect-ball, so add"):
        eclad.audit(out, model=model, suspect={"ball": ""})


def test_the_command_takes_suspects_without_the_references(folder, tmp_path):
    model = f"{picture_book.__file__}:looks_for_a_ball"
    words = ("check", folder / "data", "--model", model, "--out", tmp_path / "run.zarr")
    words += ("--size", 64, "--layers", "seen,fine,coarse", "--mean", 0, "--std", 1, "--no-report")
    result = eclad_cli(*words, "--suspect", f"ball={folder}/ball.png", "--fail-on", "shortcut")
    assert result.exit_code == 1 and "relies on a shortcut: ball." in result.stdout
    assert "--suspect takes NAME=" in eclad_cli(*words, "--suspect", "ball.png").stderr


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("opaque.png", "opaque all over"),
        ("missing.png", "no picture, folder of masks or file.py:function"),
        ("edits.py:other", "has no function 'other'"),
        ("edits.py:shrunk", "PIL image of the size"),
    ],
)
def test_a_bad_suspect_gets_one_message(folder, tmp_path, source, message):
    options = OPTIONS | {"out": tmp_path / "run.zarr", "suspect": {"x": f"{folder}/{source}"}}
    with pytest.raises(InputError, match=message):
        eclad.check(Looker("apple"), folder / "data", **options)
