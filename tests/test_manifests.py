import codecs

import pytest

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.sources.factory import open_source
from tests.helpers import MODEL_FILE, assert_same_result, eclad_json, tiny_net, write_patches

CLEAN = "path,label,lot\npatches/plain/000.png,plain,007\npatches/red/001.png,red,é\n"


def manifest(folder, text=CLEAN, encoding="utf-8"):
    (folder / "list.csv").write_bytes(text.encode(encoding))
    return folder / "list.csv"


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: codecs.BOM_UTF8.decode() + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("path;label", "Path; LABEL "),
        lambda text: text.replace(",", "\t").replace("/", "\\"),
        lambda text: ",,\n\n" + text.replace("\n", ",,\n,,,,\n"),
        lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    ],
)
def test_however_it_was_saved(tmp_path, own_patches, change):
    found = open_source(manifest(tmp_path, change(CLEAN)), None)
    assert (found.root, found.names) == (own_patches, ["plain/000.png", "red/001.png"])
    assert found.class_names == ("plain", "red")
    assert found.columns.to_dict("list") == {
        "path": ["patches/plain/000.png", "patches/red/001.png"],
        "lot": ["007", "é"],
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Images\n" + CLEAN, "header that names path and label.*'Images'"),
        (CLEAN.replace("lot", "Label"), "column label twice"),
        (CLEAN.replace(",red,", ",,"), "Line 3 of .* has no label"),
        (CLEAN.replace(",red,", ",Plain,"), "Plain, plain differ only in case"),
        (CLEAN.replace(",red,", ",\xe9,").replace(",plain,", ",e\u0301,"), "how an accent"),
        (CLEAN.replace("007", "0,07"), "line 2 of .*'07' is in a column without a name"),
        (CLEAN.replace("007", '"007'), "past line 1.*quotation marks"),
        pytest.param("x" * 200_000 + CLEAN, "must start with a header", id="huge header"),
        (CLEAN.replace("001", "099"), r"do not exist: patches/red/099.png \(line 3\)"),
        (CLEAN + "./patches/red/001.png,plain\n", r"\(line 4\) again"),
        ("path,label\n", "lists no images"),
    ],
)
def test_faults_are_named(tmp_path, own_patches, text, message):
    with pytest.raises(InputError, match=message):
        open_source(manifest(tmp_path, text), None)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_named(tmp_path, encoding):
    with pytest.raises(InputError, match="not in UTF-8"):
        open_source(manifest(tmp_path, encoding=encoding), None)


def rows(root, label=lambda path: path.parent.name):
    paths = sorted(root.rglob("*.png"), reverse=True)
    return "path,label,name\n" + "".join(f"{p},{label(p)},={p.stem}\n" for p in paths)


def test_it_gives_the_folders_run_and_keeps_its_columns(extract, tmp_path, own_patches):
    path = manifest(tmp_path, rows(own_patches))
    run = extract(data=path)
    assert_same_result(run, extract(data=own_patches), 1, 0)
    assert run.images.loc[7, ["name", "name_manifest"]].tolist() == ["red/001.png", "=001"]
    manifest(tmp_path, rows(own_patches).replace("=001", "other"))
    with pytest.raises(InputError, match="the manifest's column name differs"):
        extract(data=path, out=run.path)


def test_whole_numbers_are_the_models_outputs(extract, tmp_path):
    data = write_patches(tmp_path / "numbered", 2, classes=("10", "2.0"))
    run = extract(tiny_net(11), manifest(tmp_path, rows(data)))
    assert (run.class_names, run.attributes["class_outputs"]) == (["2", "10"], [2, 10])


def test_the_other_commands_take_one(tmp_path, own_patches):
    path, weights = manifest(tmp_path, rows(own_patches)), tmp_path / "w.safetensors"
    options = {"size": 32, "crop": 0.9, "interpolation": "bicubic", "epochs": 1}
    assert eclad.train(MODEL_FILE, path, out=weights, **options).class_names == ("plain", "red")
    path = manifest(tmp_path, "path\npatches/red/000.png\npatches/red/001.png")
    model = ("--model", MODEL_FILE, "--weights", weights)
    eclad_json("consistency", path, *model, "--steps", 2, "--out", tmp_path / "c", "--no-report")
    result = eclad.Consistency(tmp_path / "c")
    assert (len(result.images), result.attributes["settings"]["crop"]) == (2, 0.9)
