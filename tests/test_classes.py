"""Which output is which class."""

import re
import shlex

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

from eclad_rapids import InputError
from eclad_rapids.cli.flags import class_outputs
from eclad_rapids.pipeline.traits import traits_of
from eclad_rapids.runs.summary import Overall, Summary
from eclad_rapids.tasks.classification import of_classifier
from tests.helpers import opened_inputs, tiny_net


def opened(data, n_outputs, **options):
    return opened_inputs(tiny_net(n_outputs), data, size=8, **options)


def dataset(labels, **attributes):
    found = TensorDataset(torch.zeros(len(labels), 3, 8, 8), torch.tensor(labels))
    vars(found).update(attributes)
    return found


@pytest.mark.parametrize(
    ("data", "n_outputs", "expected"),
    [
        (dataset([0, 1], classes=["a", "b"], class_to_idx={"a": 1, "b": 0}), 2, {"b": 0, "a": 1}),
        (dataset([7, 3], class_to_idx={"a": 7, "b": 3}), 10, {"b": 3, "a": 7}),
        (Subset(dataset([0, 1, 2], classes=["a", "b", "c"]), [0, 2]), 3, {"a": 0, "c": 2}),
        (dataset([0, 1], classes=["bee", "zebra"]), 1000, {"bee": 309, "zebra": 340}),
        (dataset([[0], [1]], classes={"cat": 1, "dog": 0}), 2, {"dog": 0, "cat": 1}),
        (dataset([0, 1, 1], classes=["cat", "dog", "dog"]), 2, {"0": 0, "1": 1}),
        (dataset([0, 1], classes=["x", "x", "y"]), 3, {"x (0)": 0, "x (1)": 1}),
        (dataset([0.0, 2.0]), 3, {"0": 0, "2": 2}),
    ],
)
def test_a_datasets_own_mapping_is_believed(data, n_outputs, expected):
    inputs = opened(data, n_outputs)
    assert dict(zip(inputs.images.class_names, inputs.class_outputs, strict=True)) == expected


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (dataset([0, 0.7]), "The labels are measurements"),
        (dataset([0], classes=["a", "b"]) + dataset([0], classes=["b"]), "b is 1 in one and 0 in"),
        (dataset([0, -1], classes=["a", "b"]), "labels -1, which its classes"),
        (dataset([0, 1, 2], classes=["a", "b", "c"]), "2 outputs, but.*3 classes.*ordinal"),
    ],
)
def test_labels_that_are_no_outputs_are_refused(data, message):
    with pytest.raises(InputError, match=message):
        opened(data, 2)


def test_measurements_in_a_manifest_are_no_classes_until_they_are_mapped(patches, tmp_path):
    path = tmp_path / "m.csv"
    path.write_text(f"path;label\n{patches}/red/000.png;0,5\n{patches}/red/001.png;1")
    with pytest.raises(InputError, match="The labels are measurements"):
        opened(path, 2)
    assert opened(path, 2, class_map={"0,5": 1, "1": 0}).class_outputs == (1, 0)


def test_a_broken_file_of_a_dataset_is_named_or_skipped(own_patches):
    (own_patches / "red" / "003.png").write_bytes(b"broken")
    with pytest.raises(InputError, match="Cannot read item 9"):
        opened(ImageFolder(own_patches), 2).images.read(9)
    assert opened(ImageFolder(own_patches), 2, skip_unreadable=True).skipped == ["9"]


def warnings(classes, predicted, n_outputs=None, names=None):
    n_classes = max(classes) + 1
    names = names or [f"c{k}" for k in range(n_classes)]
    arrays = np.array(classes), np.array(predicted)
    found = of_classifier(*arrays, names, range(n_classes), n_outputs or n_classes)
    return [each.text for each in found]


@pytest.mark.parametrize("n_classes", [2, 12, 1000])
def test_two_swapped_classes_get_a_class_map_that_can_be_pasted(n_classes):
    names = ["it's, a=b", *(f"c {k}" for k in range(1, n_classes))]
    classes, true = np.arange(n_classes).repeat(3), [1, 0, *range(2, n_classes)]
    assert warnings(classes, classes) == []
    (warning,) = warnings(classes, np.take(true, classes), names=names)
    (text,) = shlex.split(re.search("100% with --class-map (.*) --overwrite", warning)[1])
    assert class_outputs(text) == dict(zip(names, true, strict=True))


@pytest.mark.parametrize(("n_classes", "per_class"), [(2, 200), (100, 10), (1000, 1)])
def test_guessing_is_called_chance_and_gets_no_class_map(n_classes, per_class):
    classes = np.arange(n_classes).repeat(per_class)
    first, *_ = warnings(classes, np.random.default_rng(0).integers(n_classes, size=len(classes)))
    assert re.search("(near|below) chance", first)
    assert "c0=" not in first


def test_a_class_that_is_never_recognised_is_named():
    near_chance, missed = warnings([0] * 2 + [1] * 38, [1] * 40)
    assert "95%, or 50% if each class counts alike, near chance" in near_chance
    assert "no image of c0," in missed
    classes = np.arange(50).repeat(2)
    (missed,) = warnings(classes, np.where(classes == 7, 8, classes))
    assert "no image of c7," in missed


def test_the_class_that_a_concept_is_for_is_shown_first():
    area, support = np.array([[0.3, 0.1, 0.2]] * 2), np.array([[0, 1, 0], [0, 0, -1]])
    summary = Summary(
        traits=traits_of("eclad"),
        class_names=("a", "b", "c"),
        class_sizes=np.ones(3),
        overall=Overall(3, area.mean(axis=1), area.mean(axis=1)),
        importance=np.ones(2),
        area=area,
        presence=area,
        support=support,
        columns={},
    )
    assert [summary.classes_to_show(c).tolist() for c in (0, 1)] == [[1, 0, 2], [2, 0, 1]]
