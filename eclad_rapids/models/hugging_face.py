"""Image models of the transformers library. No remote code is run."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file
from torch import nn

from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.models.checkpoints import StateDict, prefixes_of, under

_NO_REMOTE_CODE = {"trust_remote_code": False}
_POOLER = "pooler."
_HEAD = re.compile(r"class|score_head|head\.head")  # in the keys of the layers that score classes
_TASK_MODEL = re.compile(r"For\w*(Classification|Detection|Segmentation)")
_PROBLEMS = {"multi_label_classification": "multilabel", "regression": "regression"}


def is_name(name: str) -> bool:
    """Say whether a name has the hub's form OWNER/NAME, or is a folder from `save_pretrained`."""
    return ":" not in name and (name.count("/") == 1 or Path(name, "config.json").is_file())


def is_model(module: nn.Module) -> bool:
    config = getattr(module, "config", None)
    return hasattr(module, "save_pretrained") and hasattr(config, "id2label")


def build(name: str, state: StateDict | None, pretrained: bool, n_classes: int | None) -> nn.Module:
    """Build a model with as many outputs as the head in `state`, or else `n_classes`."""
    from transformers import AutoConfig

    with _fetching(name, "Check the name and the connection. It may have no code of its own."):
        config = AutoConfig.from_pretrained(name, **_NO_REMOTE_CODE)
    has_head = any("classifier" in key for key in state or ())
    builder = _builder(name, config, has_head=has_head, is_new=bool(n_classes))
    config.num_labels = n_classes or config.num_labels
    if not pretrained:
        return _shaped_for(builder, config, state)
    with _fetching(name, "It needs safetensors weights, in its folder or within reach."):
        module, loading = builder.from_pretrained(
            name,
            config=config,
            use_safetensors=True,
            use_kernels=False,  # These are code from the hub.
            ignore_mismatched_sizes=n_classes is not None,
            output_loading_info=True,
            **_NO_REMOTE_CODE,
        )
    missing = sorted(loading["missing_keys"])
    if missing and all(key.startswith(_POOLER) for key in missing):
        module.pooler = None  # It was saved without one, so its tokens are its output.
    elif missing and n_classes is None:
        raise InputError(
            f"{name} has no weights for {some_of(missing, 3)}, so it is not a trained model. "
            "Train it first, for example with `eclad train`."
        )
    return module


@contextmanager
def _fetching(name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client has many error types of its own.
        raise InputError(
            f"Cannot load {name} as a Hugging Face image model: {first_line(error)}. {remedy}"
        ) from error


def _builder(name: str, config: Any, *, has_head: bool, is_new: bool) -> Any:
    """Return the library's class that was saved, or its classifier if there is to be a new head."""
    import transformers

    names = config.architectures or [""]
    saved: Any = getattr(transformers, names[0], None)
    if not (isinstance(saved, type) and issubclass(saved, transformers.PreTrainedModel)):
        saved = None
    wants_classifier = is_new or (has_head and not _TASK_MODEL.search(names[0]))
    if saved is None or wants_classifier:
        saved = transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING.get(type(config), None)
    if isinstance(saved, tuple):  # with and without distillation
        saved = saved[0]
    if saved is None or "pixel_values" not in inspect.signature(saved.forward).parameters:
        raise InputError(
            f"{name} holds a {names[0] or config.model_type}, from which transformers builds no "
            f"{'classifier' if wants_classifier else 'model'} of images. Give a classifier, a "
            "segmenter, a detector or an image encoder."
        )
    return saved


def _shaped_for(builder: Any, config: Any, state: StateDict | None) -> nn.Module:
    """Build an untrained model with the number of classes, and the pooler, that `state` has."""
    module = builder(config)
    if state is None:
        return module
    for key, own in module.state_dict().items():
        if own.ndim in (2, 4) and _HEAD.search(key):
            saved = [state[prefix + key] for prefix in prefixes_of(key, state)]
            # The difference leaves open whether this kind has an output for "no object".
            if saved and len(saved[0]) != len(own) and saved[0].shape[1:] == own.shape[1:]:
                config.num_labels += len(saved[0]) - len(own)
                return builder(config)
    has_pooler = any(key.startswith(_POOLER) for key in module.state_dict())
    if has_pooler and not any(_POOLER in key for key in state):
        module.pooler = None
    return module


def use_image_tower(module: Any) -> None:
    """Make a model of both images and texts, such as CLIP, return its embedding of the images."""
    if is_model(module) and all(hasattr(module, f"get_{x}_features") for x in ("image", "text")):
        module.forward = module.get_image_features


def declared_task(module: Any) -> str | None:
    """Return the task that a model's configuration names, if it is not classification."""
    return _PROBLEMS.get(getattr(module.config, "problem_type", None) or "")


def with_current_keys(module: Any, state: StateDict) -> StateDict:
    """Have the library rename a state dict's keys, which differ between its files and modules."""
    own = list(module.state_dict())
    prefixes = prefixes_of(own[-1], state)
    if len(prefixes) != 1 or set(own) <= set(inside := under(prefixes[0], state)):
        return state
    try:
        twin, loading = type(module).from_pretrained(
            None, config=module.config, state_dict=inside, output_loading_info=True
        )
    except (RuntimeError, ValueError):  # The caller names the keys that do not fit.
        return state
    if loading["missing_keys"] or loading["unexpected_keys"]:
        return state
    others = {key: value for key, value in state.items() if not key.startswith(prefixes[0])}
    return others | {prefixes[0] + key: value for key, value in twin.state_dict().items()}


def as_saved(module: Any) -> StateDict:
    """Return a module's weights under the keys that the library gives them in a file."""
    with TemporaryDirectory() as folder:
        module.save_pretrained(folder)
        files = sorted(Path(folder).glob("*.safetensors"))
        return {key: value.clone() for file in files for key, value in load_file(file).items()}


def class_names(module: Any) -> tuple[str, ...] | None:
    """Return the class names in a model's configuration.

    The library's placeholders give None. So do ImageNet's names, whose synonyms are known anyway.
    """
    names = tuple(name for _, name in sorted(module.config.id2label.items()))
    is_imagenet = len(names) == 1000 and names[0].startswith("tench")
    return None if len(names) < 2 or names[0] == "LABEL_0" or is_imagenet else names
