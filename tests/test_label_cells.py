"""Cells of labels as spreadsheets write them, and outputs of several heads."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids._numbers import as_numbers, doubtful_number
from eclad_rapids.audits.predictors import _as_quantity_or_text
from eclad_rapids.sources.factory import open_source
from tests.counted_things import OPTIONS, Squares, counts_of, labels, write_squares
from tests.helpers import Wrapped, eclad_json


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1,250.5", "2,300", "80.5"], [1250.5, 2300, 80.5]),
        (["1.250,5", "2.300", "80"], [1250.5, 2300, 80]),
        (["2,300", "1,000,000"], [2300, 1e6]),
        (["2,300", "0,125"], [2.3, 0.125]),
        (["1\u202f250,5", "1'000", "\u22122"], [1250.5, 1000, -2]),
        (["1,23,456", "1.5E+03"], [123456, 1500]),
        (["1.375", "2"], [1.375, 2]),
        (["0 2", "1,2,3", "5%", "1"], [np.nan, np.nan, np.nan, 1]),
    ],
)
def test_a_column_shows_its_decimal_mark(cells, numbers):
    np.testing.assert_array_equal(as_numbers(pd.Series(cells)), numbers)
    assert doubtful_number(pd.Series(cells)) is None


@pytest.mark.parametrize("cells", [["2,000", "1,000"], ["1.250", "80"], ["2,300", "4.5", "4,5"]])
def test_a_column_may_leave_its_decimal_mark_open(cells):
    assert doubtful_number(pd.Series(cells)) == cells[0]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"), 16)


def manifest(root, folder, **columns):
    table = pd.DataFrame({"path": sorted(root.glob("images/*"))} | columns)
    table.to_csv(folder / "list.csv", index=False)
    return folder / "list.csv"


def extract(model, data, **options):
    options = OPTIONS | {"method": "evidence", "test_concepts": False} | options
    return eclad.extract(model, data, out=data.with_suffix(".zarr"), **options)


def flags(root):
    return pd.read_csv(root / "columns.csv")[["red", "green"]]


@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (lambda red, green: " ".join(["0"] * red + ["1"] * green), {}),
        (lambda red, green: " ".join(["a"] * red + ["b"] * green), {}),
        (lambda red, green: f"[{red}, {green}]", {}),
        (lambda red, green: f"{red} {green}", {"task": "multilabel"}),
    ],
    ids=["outputs", "names", "list of flags", "flags"],
)
def test_spaces_and_rows_of_flags(root, tmp_path, cell, options):
    data = manifest(root, tmp_path, label=[cell(*row) for row in flags(root).to_numpy()])
    np.testing.assert_array_equal(
        extract(Squares(labels), data, **options).read("image_label"), flags(root)
    )


def test_a_name_may_hold_a_space(root, tmp_path):
    data = manifest(root, tmp_path, label=["big spot", "small spot"] * 8)
    assert extract(Squares(labels), data).class_names == ["big spot", "small spot"]


def test_a_blank_is_neither_right_nor_wrong(root, tmp_path):
    table = flags(root).astype(float).mask(np.arange(32).reshape(16, 2) % 3 == 0)
    data, targets = manifest(root, tmp_path, **table), ["red", "green"]
    run = extract(Squares(labels), data, targets=targets)
    assert (run.performance[["precision", "recall", "specificity", "auc"]] == 1).all(axis=None)
    assert (
        run.images["correct"].all() and run.performance["images"].tolist() == table.sum().tolist()
    )
    assert extract(Squares(labels), data, targets=targets).path == run.path
    eclad_json("find", run.path, "--out", tmp_path / "found.csv")
    found = pd.read_csv(tmp_path / "found.csv").sort_values("path")
    np.testing.assert_array_equal(found[targets], table)


def test_a_single_column_of_flags_may_have_blanks(root, tmp_path):
    column = flags(root)["red"].mask(np.arange(16) % 5 == 0)
    model = Squares(lambda cells: labels(cells)[:, :1])
    run = extract(model, manifest(root, tmp_path, red=column), targets="red", task="multilabel")
    np.testing.assert_array_equal(run.read("image_label")[:, 0], column)


@pytest.mark.parametrize(
    ("cell", "message"),
    [("NaN", "line 3 .* is NaN"), ("#DIV/0!", "line 3"), ("n.d.", "'n.d.' are not")],
)
def test_a_word_among_measurements_is_named(root, tmp_path, cell, message):
    data = manifest(root, tmp_path, label=[0.5, cell, *np.arange(14) + 0.25])
    with pytest.raises(InputError, match=message):
        extract(Squares(lambda cells: counts_of(cells)[:, :1]), data)


def test_a_long_cell_is_read_and_widens_no_other(root, tmp_path):
    columns = open_source(
        manifest(root, tmp_path, label="a", rle=["1 " * 99_999 + "1"] + ["2"] * 15)
    ).columns
    assert len(columns["rle"].iloc[0]) == 199_999
    assert _as_quantity_or_text(columns["rle"]).nbytes < 1000


@pytest.mark.parametrize(
    "shaped",
    [
        lambda red, green: (red[:, None], green[:, None]),
        lambda red, green: {"green": green, "red": red},
        lambda red, green: torch.stack([red, green], dim=1)[:, None],
    ],
    ids=["pair", "by name", "points"],
)
@pytest.mark.slow_after(2)
def test_a_regressor_may_shape_its_numbers(root, tmp_path, shaped):
    heads = nn.ModuleList(nn.Linear(1, 1) for _ in range(2))
    for head in heads:
        head.weight.data[:], head.bias.data[:] = 1, 0

    def forward(net, inputs, heads):
        return shaped(*(head(net(inputs)[:, k, None])[:, 0] for k, head in enumerate(heads)))

    counts = {"red": np.resize([0, 0, 1, 2], 16), "green": np.arange(16) // 4 % 2.0}
    counts["green"][3] = np.nan
    data, model = (
        manifest(root, tmp_path, **counts),
        Wrapped(forward, Squares(counts_of), heads=heads),
    )
    run = extract(model, data, targets=["red", "green"])
    assert run.performance["images"].tolist() == [16, 15] and (run.performance["r2"] > 0.99).all()
    assert eclad.write_report(eclad.audit(run, model=model, seeds=0, device="cpu").run).is_file()


def test_a_head_of_two_logits_is_not_taken_for_two_labels(root, tmp_path):
    def forward(net, inputs, first, second):
        return first(net(inputs)), second(net(inputs))

    model = Wrapped(forward, Squares(counts_of), first=nn.Linear(3, 2), second=nn.Linear(3, 2))
    with pytest.raises(InputError, match="two numbers for each of the 2 targets"):
        extract(model, manifest(root, tmp_path, **flags(root)), targets=["red", "green"])
