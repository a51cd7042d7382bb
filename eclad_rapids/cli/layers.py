"""`eclad layers`."""

from dataclasses import asdict

from eclad_rapids.cli.command import Outcome
from eclad_rapids.cli.flags import Arguments, with_flags
from eclad_rapids.cli.output import table
from eclad_rapids.options.extraction import ExtractOptions


@with_flags(ExtractOptions, "model", "weights", "size", "task")
def layers(arguments: Arguments) -> Outcome:
    """List the layers that --layers takes, and mark those used by default."""
    from eclad_rapids.models import loading
    from eclad_rapids.models.architectures import build_model
    from eclad_rapids.models.behaviour import aligned_layers, checked_trace, layers_to_choose_from
    from eclad_rapids.models.layer_choice import choose_layers

    model, weights = arguments["model"], arguments["weights"]
    if model is not None and weights is None:
        module = build_model(model, pretrained=False)  # Shapes need no download.
        module.eval()
    else:
        module = loading.load_model(model, weights)
    preprocessing = loading.preprocessing_of(module).overridden(arguments["size"])
    traced = checked_trace(module, preprocessing, task=arguments["task"])
    found, chosen = aligned_layers(traced), choose_layers(module, layers_to_choose_from(traced))
    rows = [
        (
            layer.name,
            f"{layer.height} × {layer.width}",
            layer.channels,
            "default" if layer in chosen else "",
        )
        for layer in found
    ]
    return Outcome(
        {"layers": [asdict(layer) | {"default": layer in chosen} for layer in found]},
        table([("layer", "grid", "channels", ""), *rows]),
    )
