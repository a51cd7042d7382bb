from pathlib import Path
from unittest.mock import patch

import pandas as pd
import pytest
import timm

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.study import tasks
from eclad_rapids.study.definition import read_study
from tests.helpers import MODEL_FILE, STUDY, eclad_cli, write_study

SHIPPED = Path(__file__).parents[1] / "examples" / "studies"


def counted(study, out):
    with (
        patch.object(tasks, "train", wraps=tasks.train) as train,
        patch.object(tasks, "extract", wraps=tasks.extract) as extract,
    ):
        result = eclad.run_study(study, out=out, device="cpu")
    return result, (train.call_count, extract.call_count)


@pytest.mark.slow
def test_a_grid_trains_each_model_once_and_resumes(tmp_path, open_page):
    study, out = write_study(tmp_path), tmp_path / "out"
    result, calls = counted(study, out)
    assert calls == (2, 4)
    table = pd.read_csv(result.csv)
    assert table[["seed", "variant", "concepts"]].values.tolist() == [
        [seed, *variant] for seed in (0, 1) for variant in (["'=three", 3], ["five", 5])
    ]
    last = table.iloc[-1]
    assert eclad.open_run(out / last["store"]).layers == ["0", "2"]
    assert eclad.read_validation(out / last["store"]).summed.ic == pytest.approx(
        last["ic"], nan_ok=True
    )
    page = open_page(result.report)
    assert page.locator(".summary tbody th").all_inner_texts() == ["=three", "five"]
    assert page.locator("img.chart").count() == 1 + 2

    again, calls = counted(study, out)
    assert calls == (0, 0)
    assert again.cells.equals(result.cells)
    assert counted(write_study(tmp_path, STUDY.replace("= 5", "= 4")), out)[1] == (0, 2)
    assert counted(write_study(tmp_path, STUDY.replace("epochs = 2", "epochs = 1")), out)[1] == (
        2,
        4,
    )


@pytest.mark.slow
def test_a_failed_cell_is_recorded_and_the_rest_go_on(tmp_path, open_page):
    study, out = write_study(tmp_path, STUDY.replace('"2"]', '"<b>9"]')), tmp_path / "out"
    assert eclad_cli("study", study, "--out", out, "--device", "cpu").exit_code == 3
    errors = pd.read_csv(out / "results.csv")["error"]
    assert errors.isna().tolist() == [True, False, True, False]
    page = open_page(out / "report.html")
    assert "2 of 4 cells failed" in page.get_by_role("alert").inner_text()
    assert "no layer '<b>9'" in page.inner_text("main")
    assert counted(study, out)[1] == (0, 2)


@pytest.mark.slow
def test_a_users_folder_is_known_by_its_contents(tmp_path):
    data = eclad.synthesize("isA", tmp_path / "mine", per_class=4, size=48)
    text = f"""models = ['{MODEL_FILE}']
        train = {{epochs = 1, size = 40}}
        [[datasets]]
        name = "mine"
        data = "mine/train"
        masks = "mine"
        important = [1]
        train = {{size = 32}}"""
    study, out = write_study(tmp_path, text), tmp_path / "out"
    result, _ = counted(study, out)
    assert eclad.open_run(out / result.cells["store"][0]).settings["size"] == (32, 32)
    primitives = eclad.read_validation(out / result.cells["store"][0]).primitives
    assert primitives["important"].tolist() == [True, False, False]
    next(data.rglob("*.png")).unlink()
    assert counted(study, out)[1] == (1, 1)


@pytest.mark.slow
def test_a_study_takes_a_manifest_and_sees_it_change(tmp_path):
    data = eclad.synthesize("isA", tmp_path / "mine", per_class=4, size=48)
    rows = [f"{p.parent.name}/{p.name},{p.parent.name}" for p in sorted(data.glob("*/*.png"))]
    text = f"""models = ['{MODEL_FILE}']
        train = {{epochs = 1, size = 32}}
        [[datasets]]
        name = "mine"
        data = "mine/train/list.csv"
        masks = "mine"
        important = [1]"""
    study, out = write_study(tmp_path, text), tmp_path / "out"
    for listed in (rows, rows[1:]):
        (data / "list.csv").write_text("\n".join(["image,class", *listed]))
        result, calls = counted(study, out)
        assert calls == (1, 1)
        assert len(eclad.open_run(out / result.cells["store"][0]).images) == len(listed)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds", "seed", "no key 'seed'. Did you mean seeds"),
        ("[0, 1]", "[0, 0]", "0 comes twice"),
        ("[0, 1]", "3", r"seeds must be list\[int\], not 3"),
        ("n_concepts = 3", "n-concepts = 3", "Did you mean n_concepts"),
        ("n_concepts = 3", 'n_concepts = "3"', "n_concepts must be int"),
        ("n_concepts = 3", 'standardize = "false"', "standardize must be bool"),
        ('"colorGB"', '"colourGB"', "synth must be one of"),
        ('"colorGB"', "“colorGB”", "straight quotes"),
        ('name = "five"', "", "needs name"),
        ("tiny_net']", "tiny_net', 'resnet81']", "'resnet81' is neither"),
        ('["0", "2"]', '{vgg16 = ["0"]}', "names vgg16, but not the model"),
    ],
)
def test_a_bad_study_is_refused_before_any_work(tmp_path, old, new, message):
    with pytest.raises(InputError, match=f"grid.toml.*{message}"):
        eclad.run_study(write_study(tmp_path, STUDY.replace(old, new)), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_study_as_windows_saves_it(tmp_path):
    expected, path = read_study(write_study(tmp_path)), tmp_path / "grid.toml"
    path.write_text(STUDY, encoding="utf-8-sig", newline="\r\n")
    assert read_study(path) == expected
    path.write_text(STUDY, encoding="utf-16")
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_study(path)


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_studies_are_valid(path, tmp_path):
    for folder in ("magnetic_tile", "mvtec/leather/test"):
        (tmp_path / folder).mkdir(parents=True)
    wanted = {}
    for cell in read_study(path, tmp_path):
        wanted.setdefault(cell.model.name, set()).update(cell.extract.get("layers", ()))
    for name, layers in wanted.items():
        assert timm.is_model(name)
        assert not layers or layers <= set(dict(timm.create_model(name).named_modules()))
