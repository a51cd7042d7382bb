"""ONNX files, converted by onnx2torch and checked against onnxruntime."""

import ast
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn

from eclad_rapids._remote import local_file, origin_of
from eclad_rapids.errors import EcladError, InputError, first_line, missing_extra, some_of
from eclad_rapids.models.files import yolo
from eclad_rapids.models.files.graph_network import (
    GraphNetwork,
    Step,
    Value,
    are_alike,
    as_values,
)
from eclad_rapids.models.files.onnx_operators import OPERATORS

try:
    import onnx
    import onnxruntime
    from onnx2torch import convert
    from onnx2torch.node_converters import registry
    from onnx2torch.utils.common import OperationConverterResult, onnx_mapping_from_node
except ImportError as error:
    raise missing_extra("onnx", "An ONNX file") from error

_NEWEST_OPSET = 17  # that onnx2torch knows
_REMEDY = "Export the model in another way, or give it as a .pt2 file or with --weights."


def load(path: Path) -> nn.Module:
    try:
        model = _read(path)
        session = onnxruntime.InferenceSession(path, _quietly(), ["CPUExecutionProvider"])
    except EcladError:
        raise
    except Exception as error:  # Both libraries have error types of their own.
        raise InputError(
            f"Cannot read {path} as ONNX: {first_line(error)}. Copy it again."
        ) from error
    given = session.get_inputs()
    if [each.type for each in given] != ["tensor(float)"]:
        raise InputError(
            f"{path} takes {some_of(f'{x.name} as {x.type}' for x in given)}. Export it with one "
            "input, the images in float32."
        )
    shape = [side if isinstance(side, int) and side > 0 else None for side in given[0].shape]
    network = _network(_converted(path, model), shape, [x.name for x in session.get_outputs()])
    inputs = network.trial_input()
    expected = list(map(torch.from_numpy, session.run(None, {given[0].name: inputs.numpy()})))
    with torch.no_grad():
        if not are_alike(network.run_graph(inputs), expected):
            raise InputError(f"Converted, {path} gives other answers than onnxruntime. {_REMEDY}")
    facts = {each.key: each.value for each in model.metadata_props}
    if facts.get("author") != "Ultralytics":
        return network
    names, size = (ast.literal_eval(facts[name]) for name in ("names", "imgsz"))
    is_decoded = facts.get("end2end") == "True"
    return yolo.wrapped(network, facts["task"], names, size, int(facts["stride"]), is_decoded)


def _quietly() -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return options


def _read(path: Path) -> Any:
    """Read a model, with the weights that it keeps in files beside it."""
    model = onnx.load(path, load_external_data=False)
    entries = (entry for each in model.graph.initializer for entry in each.external_data)
    for name in {entry.value for entry in entries if entry.key == "location"}:
        if origin_of(path) is not None:
            local_file(path.parent / name)
    onnx.load_external_data_for_model(model, str(path.parent))
    return model


def _converter(operation_type: str, version: int, domain: str) -> Any:
    if domain or operation_type not in OPERATORS:
        return registry.get_converter(operation_type, version, domain)
    own = OPERATORS[operation_type]
    return lambda node, _: OperationConverterResult(
        own(dict(node.attributes)), onnx_mapping_from_node(node)
    )


def _converted(path: Path, model: Any) -> fx.GraphModule:
    _with_weights_in_place(model.graph)
    model = onnx.shape_inference.infer_shapes(model)  # while every operator is still known
    version = _as_older_opset(model)

    def unknown() -> Iterator[str]:
        for node in model.graph.node:
            try:
                _converter(node.op_type, version, node.domain)
            except NotImplementedError:
                yield node.op_type

    if operators := sorted(set(unknown())):
        raise InputError(
            f"{path} has the operator {some_of(operators)}, which cannot be converted. {_REMEDY}"
        )
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            patch("onnx2torch.converter.get_converter", _converter),
        ):
            return convert(model)
    except Exception as error:
        raise InputError(f"Cannot convert {path}: {first_line(error)}. {_REMEDY}") from error


def _with_weights_in_place(graph: Any) -> None:
    """Undo the Identity by which an export shares equal weights, which the converter needs."""
    weights, same = {each.name for each in graph.initializer}, dict[str, str]()
    for node in list(graph.node):
        node.input[:] = [same.get(name, name) for name in node.input]
        if node.op_type == "Identity" and node.input[0] in weights:
            same[node.output[0]] = node.input[0]
            graph.node.remove(node)


def _as_older_opset(model: Any) -> int:
    """Write newer operators as the converter knows them, and return the version of those.

    Nearly all only allow more types. Any that now means something else fails the later comparison.
    """
    opset = next(each for each in model.opset_import if each.domain in ("", "ai.onnx"))
    constants = {each.name: each for each in model.graph.initializer}
    nodes = model.graph.node
    constants |= {x.output[0]: x.attribute[0].t for x in nodes if x.op_type == "Constant"}
    for node in nodes if opset.version > _NEWEST_OPSET else ():
        takes_axes = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
        if takes_axes and node.input[1:] and node.input[1] in constants:
            axes = onnx.numpy_helper.to_array(constants[node.input.pop()]).tolist()
            node.attribute.append(onnx.helper.make_attribute("axes", axes))
    for node in nodes:
        if node.op_type == "Reshape":  # Its one attribute is about tensors with no values.
            node.ClearField("attribute")
        while node.input and not node.input[-1]:  # An optional input that is left out.
            node.input.pop()
    opset.version = min(opset.version, _NEWEST_OPSET)
    return int(opset.version)


def _network(module: fx.GraphModule, shape: list[int | None], names: list[str]) -> GraphNetwork:
    values = partial(as_values, input_name=next(iter(module.graph.nodes)).name)
    steps, weights = [], {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            weights[node.name] = module.get_buffer(node.target)
        elif node.op.startswith("call"):
            operator = node.target if callable(node.target) else module.get_submodule(node.target)
            steps.append(Step(node.name, operator, (values(node.args), dict(values(node.kwargs)))))
    (outputs,) = values(module.graph.output_node().args)
    outputs = [outputs] if isinstance(outputs, Value) else list(outputs)
    return GraphNetwork(steps, weights, outputs, shape, _Named(names))


class _Named:
    """Gives a single output as it is, and several by their names, which `--output` takes."""

    def __init__(self, names: list[str]) -> None:
        self._names = names

    def __call__(self, outputs: list[torch.Tensor]) -> Any:
        return dict(zip(self._names, outputs, strict=True)) if outputs[1:] else outputs[0]
