"""A model as ONNX and as `.pt2` gives what it gives from its weights."""

import copy
import io
import pickle
import zipfile
from pathlib import Path

import onnx
import pytest
import timm
import torch
from torch import nn

import eclad_rapids as eclad
from eclad_rapids import InputError
from eclad_rapids.backend.precision import float32_precision
from eclad_rapids.models.files import onnx_operators
from tests.helpers import (
    SIZE,
    Wrapped,
    assert_close,
    assert_same_result,
    eclad_cli,
    eclad_json,
    tiny_net,
    write_concepts,
)
from tests.simulated_gpu import REAL_AND_SIMULATED

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@float32_precision("tf32")  # PyTorch exports only with its own default.
def export(model, path, batch=1, shape=(3, SIZE, SIZE)):
    """Save a model for a fixed batch, or with None for any. The older exporter is the quicker."""
    example = (torch.zeros(batch or 2, *shape),)
    if path.suffix == ".pt2":
        free = None if batch else [{0: torch.export.Dim.AUTO}]
        torch.export.save(torch.export.export(model.eval(), example, dynamic_shapes=free), path)
    elif path.stem == "new":
        torch.onnx.export(model.eval(), example, path, verbose=False)
    else:
        free = None if batch else {"x": {0: "batch"}}
        torch.onnx.export(
            model.eval(), example, path, dynamo=False, input_names=["x"], dynamic_axes=free
        )
    return str(path)


def viewing():
    """`tiny_net`, with a reshape in which an export fixes the batch's size."""
    return Wrapped(lambda net, x: net[6](net[:5](x).view(x.shape[0], 12)), tiny_net())


@pytest.mark.parametrize(
    ("name", "batch"),
    [
        ("m.onnx", 1),
        ("m.pt2", 5),
        ("m.onnx", None),
        ("m.onnx", 2),
        ("m.pt2", 1),
        ("m.pt2", None),
        ("new.onnx", 1),
    ],
)
@pytest.mark.slow_after(2)
def test_an_export_gives_the_result_of_the_weights(extract, tmp_path, name, batch):
    ours, theirs = extract(export(viewing(), tmp_path / name, batch), size=None), extract()
    assert_same_result(ours, theirs, gap=1e-3)
    assert_close(ours.images["confidence"], theirs.images["confidence"], 1e-5)
    assert ours.warnings == theirs.warnings


@pytest.mark.parametrize("where", REAL_AND_SIMULATED)
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
@pytest.mark.slow
def test_an_export_runs_on_the_device(extract, tmp_path, name, where):
    assert_same_result(extract(export(viewing(), tmp_path / name), device=where), extract(), 0.99)


def test_channels_may_come_last_and_a_softmax_at_the_end(extract, tmp_path):
    model = Wrapped(lambda net, x: net(x.permute(0, 3, 1, 2)).softmax(dim=1), tiny_net())
    run = extract(export(model, tmp_path / "m.onnx", 2, (SIZE, SIZE, 3)), batch_size=5)
    assert_same_result(run, extract(), gap=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "batch"), [("m.onnx", None), ("new.onnx", 1), ("m.pt2", 1)])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("resnet10t", {}),
        ("convnext_atto", {}),
        ("vit_tiny_patch16_224", {"depth": 2, "img_size": 64}),
    ],
)
def test_real_architectures_answer_alike_for_any_number_of_images(
    tmp_path, architecture, options, name, batch
):
    torch.manual_seed(0)
    model, images = (
        timm.create_model(architecture, num_classes=4, **options),
        torch.rand(3, 3, 64, 64),
    )
    loaded = eclad.load_model(export(model, tmp_path / name, batch, (3, 64, 64)))
    sent = pickle.loads(pickle.dumps(copy.deepcopy(loaded)))
    with torch.no_grad():
        assert_close(sent(images), model(images), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.onnx", "m.pt2"])
def test_every_command_that_writes_no_weights_takes_an_export(patches, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    model = ["--model", export(viewing(), tmp_path / name)]
    again = model if name == "m.pt2" else []  # A store may name ONNX, which holds no program.
    assert eclad_json("layers", *model)["layers"]
    store = eclad_json("check", patches, *model, "--workers", 1)["store"]
    assert eclad_cli("audit", store, "--seeds", 0).exit_code == (2 if again else 0)
    eclad_json("audit", store, *again, "--seeds", 1)
    eclad_json("explain", store, patches / "red", *again, "--out", "explained")
    eclad_json("consistency", patches, *model, "--steps", 3)
    eclad_json("fairness", patches, "--concepts", write_concepts(tmp_path / "concepts"), *model)
    for command in (["repair", store, "--flagged"], ["train", patches, *model]):
        assert "writes weights" in eclad_cli(*command, "--out", "w.safetensors").stderr


def test_an_operator_that_cannot_be_converted_is_named(tmp_path):
    model = Wrapped(lambda net, x: net(x.tril()), tiny_net())
    with pytest.raises(InputError, match="the operator Trilu, which cannot be converted"):
        eclad.load_model(export(model, tmp_path / "m.onnx"))


def test_a_wrong_conversion_is_caught_by_onnxruntime(tmp_path, monkeypatch):
    path = export(tiny_net(activation=nn.GELU), tmp_path / "m.onnx")
    assert "Gelu" in {node.op_type for node in onnx.load(path).graph.node}
    eclad.load_model(path)
    monkeypatch.setattr(onnx_operators.Gelu, "forward", lambda _, values: values.relu())
    with pytest.raises(InputError, match="other answers than onnxruntime"):
        eclad.load_model(path)


@pytest.mark.parametrize("bounds", [(1, 4, 1), (-3, 99, 2), (4, 0, -1), (-1, -99, -2)])
def test_slices_are_numpys(bounds):
    values, (start, end, step) = torch.arange(12).view(2, 6), torch.tensor(bounds)[:, None]
    found = onnx_operators.Slice({})(values, start, end, torch.tensor([-1]), step)
    assert found.tolist() == values.numpy()[:, slice(*bounds)].tolist()


def test_mistakes_with_a_models_file_get_the_right_advice(extract, tmp_path):
    path = export(tiny_net(), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="Give it as --model"):
        eclad.load_model("resnet18", path)
    with pytest.raises(InputError, match="exported for 32 × 32"):
        extract(path, size=48)
    for name in ("cut.onnx", "cut.pt2"):
        (tmp_path / name).write_bytes(Path(path).read_bytes()[:200])
        with pytest.raises(InputError, match=f"Cannot read .*{name}"):
            eclad.load_model(str(tmp_path / name))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("where", ["sample_inputs", "weights_config", "models/"])
def test_a_pt2_file_cannot_bring_code(tmp_path, where):
    path, trace, saved = (
        export(tiny_net(), tmp_path / "m.pt2", None),
        tmp_path / "ran",
        io.BytesIO(),
    )
    torch.save(Touching(trace), saved)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "bad.pt2", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            if where in name:
                content = content.replace(b'"use_pickle": false', b'"use_pickle": true', 1)
                content = content.replace(
                    b'"expr_str": "', f"\"expr_str\": \"open('{trace}', 'w') and ".encode()
                )
            is_pickle = ("sample_inputs" in name and where == "sample_inputs") or (
                name.endswith("weight_0") and "config" in where
            )
            new.writestr(name, saved.getvalue() if is_pickle else content)
    with pytest.raises(InputError):
        eclad.load_model(str(tmp_path / "bad.pt2"))
    assert not trace.exists()
