"""Image models of the transformers library. No remote code is run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from safetensors.torch import load_file
from torch import nn

from eclad_rapids.errors import InputError, first_line, some_of
from eclad_rapids.models.checkpoints import StateDict, prefixes_of, under

_NO_REMOTE_CODE = {"trust_remote_code": False}
_OTHER_KINDS = ("ForObjectDetection", "ForSemanticSegmentation")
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

    heads = [v for k, v in (state or {}).items() if "classifier" in k and v.ndim in (2, 4)]
    has_no_object = any("class_labels_classifier" in key for key in state or ())  # as DETR has
    try:
        config = AutoConfig.from_pretrained(name, **_NO_REMOTE_CODE)
        builder = _builder(config, is_classifier=bool(heads or n_classes), is_new=bool(n_classes))
        if heads:
            n_classes = len(heads[-1]) - has_no_object
        config.num_labels = n_classes or config.num_labels
        if not pretrained:
            return builder.from_config(config, **_NO_REMOTE_CODE)
        module, loading = builder.from_pretrained(
            name,
            config=config,
            use_safetensors=True,
            use_kernels=False,  # These are code from the hub.
            ignore_mismatched_sizes=n_classes is not None,
            output_loading_info=True,
            **_NO_REMOTE_CODE,
        )
    except Exception as error:  # The hub's client has many error types of its own.
        raise InputError(
            f"Cannot load {name} as a Hugging Face image model: {first_line(error)}. Check "
            "the name and the connection. It needs safetensors weights, and no code of its own."
        ) from error
    if loading["missing_keys"] and n_classes is None:
        raise InputError(
            f"{name} has no weights for {some_of(sorted(loading['missing_keys']), 3)}, so it is "
            "not a trained model. Train it first, for example with `eclad train`."
        )
    return module


def _builder(config: Any, *, is_classifier: bool, is_new: bool) -> Any:
    """Return the library's class that builds a model of the kind that was saved."""
    import transformers

    saved = (config.architectures or [""])[0]
    for kind in _OTHER_KINDS:
        if saved.endswith(kind) and not is_new:
            return getattr(transformers, f"AutoModel{kind}")
    if saved.endswith("Model") and not is_classifier:
        return transformers.AutoModel
    return transformers.AutoModelForImageClassification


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
