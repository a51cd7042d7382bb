"""`.pt2` files from `torch.export.save`.

PyTorch's loader would unpickle and evaluate whatever such a file holds, so it is looked over first.
"""

import io
import json
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.export.graph_signature import InputKind, OutputKind

from eclad_rapids.errors import EcladError, InputError, first_line
from eclad_rapids.models.files.graph_network import GraphNetwork, Step, as_values

_PLAIN_ENTRY = re.compile(
    r"archive_\w+|byteorder|\.data/\w+|extra/.*|models/\w+\.json|data/sample_inputs/\w+\.pt"
    r"|data/(weights|constants)/(\w+\.json|(weight|tensor)_\d+)"
)
_WORD = (
    r"(?:[A-Z][A-Za-z]*|[a-z]{1,2}\d+|'[a-z]{1,2}\d+'|oo|(?:positive|integer|real|nonnegative)=)"
)
_ALLOWED = {  # by their keys in the JSON
    "target": re.compile(
        r"torch\.ops\.(aten|torchvision)\.(?!from_file|save)[a-z_]\w*\.\w+|torch\.sym_[a-z]+"
        r"|math\.(trunc|ceil|floor)|_operator\.(add|sub|mul|floordiv|truediv|mod|pow|neg|getitem"
        r"|eq|ne|le|lt|ge|gt|and_|or_)"
    ),
    "expr_str": re.compile(rf"(?>{_WORD}|[-+*/%<>=,() \d])*"),
    "name": re.compile(r"[\w.]*"),
}
_ONLY_CHECKS = ("_assert", "sym_constrain")


@dataclass(frozen=True)
class _Operator:
    """Calls one of PyTorch's operators by its name, since those cannot be sent to workers."""

    name: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operator: Any = reduce(getattr, self.name.split("."), torch.ops)
        return operator(*args, **kwargs)


def load(path: Path) -> nn.Module:
    try:
        _require_plain(path)
        with warnings.catch_warnings(action="ignore"):
            program = torch.export.load(path)
    except EcladError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot read {path}: {first_line(error)}. Save it again with torch.export.save, in "
            f"this version of PyTorch, {torch.__version__}."
        ) from error
    return _network(path, program)


def _require_plain(path: Path) -> None:
    """Refuse a file with more than tensors and a graph of PyTorch's own operators."""

    def objections(archive: zipfile.ZipFile) -> Iterator[str]:
        for entry in archive.namelist():
            name = entry.partition("/")[2]
            if not _PLAIN_ENTRY.fullmatch(name):
                yield f"the entry {entry!r}"
            elif name.startswith("data/sample_inputs") and (content := archive.read(entry)):
                torch.load(io.BytesIO(content), "cpu", weights_only=True)
            elif name.endswith(".json") and not name.startswith("extra/"):
                yield from _objections_to(json.loads(archive.read(entry)))

    with zipfile.ZipFile(path) as archive:
        if (found := next(objections(archive), None)) is not None:
            raise InputError(
                f"{path} holds {found}, which is more than tensors and plain operators, and is not "
                "loaded. Export the model without it, or give it with --weights."
            )


def _objections_to(value: Any, key: str = "") -> Iterator[str]:
    if key == "use_pickle" and value:
        yield "a pickled object"
    elif isinstance(value, str) and key in _ALLOWED and not _ALLOWED[key].fullmatch(value):
        yield f"the {'operator' if key == 'target' else 'text'} {value[:80]!r}"
    elif isinstance(value, dict):
        yield from (x for name, item in value.items() for x in _objections_to(item, name))
    elif isinstance(value, list):
        yield from (x for item in value for x in _objections_to(item, key))


def _network(path: Path, program: Any) -> GraphNetwork:
    signature, stored = program.graph_signature, program.state_dict | program.constants
    if len(given := signature.user_inputs) != 1:
        raise InputError(f"{path} takes {len(given)} inputs. Export it with the images alone.")
    specs = (each for each in signature.input_specs if each.kind != InputKind.USER_INPUT)
    weights = {each.arg.name: stored[each.target] for each in specs}

    steps, values = [], partial(as_values, input_name=given[0])
    for node in program.graph.nodes:
        if node.name == given[0]:
            shape = [side if isinstance(side, int) else None for side in node.meta["val"].shape]
        if node.op != "call_function" or any(word in str(node.target) for word in _ONLY_CHECKS):
            continue
        args, operator = values(node.args), node.target
        if operator is torch.ops.aten.linear.default and _has_own_weights(node, weights):
            operator, args = _linear(*(weights.pop(x.name) for x in args[1:] if x)), args[:1]
        elif isinstance(operator, torch._ops.OpOverload):
            operator = _Operator(str(operator))
        steps.append(Step(node.name, operator, (args, dict(values(node.kwargs)))))
    results = zip(signature.output_specs, values(program.graph.output_node().args[0]), strict=True)
    outputs = [value for spec, value in results if spec.kind == OutputKind.USER_OUTPUT]
    return GraphNetwork(steps, weights, outputs, shape, program.call_spec.out_spec.unflatten).cpu()


def _has_own_weights(node: Any, weights: dict[str, torch.Tensor]) -> bool:
    return all(x is None or (x.name in weights and len(x.users) == 1) for x in node.args[1:])


def _linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    """Return a module, by which a trial run knows the classifier and what that reads."""
    module: Any = nn.Linear(weight.shape[1], len(weight), device="meta")
    module.weight, module.bias = nn.Parameter(weight), None if bias is None else nn.Parameter(bias)
    return module
