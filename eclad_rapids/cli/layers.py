"""`eclad layers`."""

from dataclasses import asdict

from eclad_rapids.cli import options
from eclad_rapids.cli.command import Outcome, numbers
from eclad_rapids.cli.output import table


def layers(
    model: options.Model = None, weights: options.Weights = None, size: options.Size = None
) -> Outcome:
    """List the layers that --layers takes, and mark those used by default."""
    from eclad_rapids.models import loading
    from eclad_rapids.models.architectures import build_model
    from eclad_rapids.models.behaviour import checked_trace, layers_in_frame
    from eclad_rapids.models.layer_choice import choose_layers

    if model is not None and weights is None:
        module = build_model(model, pretrained=False)  # Shapes need no download.
        module.eval()
    else:
        module = loading.load_model(model, weights)
    preprocessing = loading.preprocessing_of(module).overridden(numbers("--size", size, int))
    found = layers_in_frame(checked_trace(module, preprocessing))
    chosen = choose_layers(module, found)
    rows = [
        (
            layer.name,
            f"{layer.height} × {layer.width}",
            layer.channels,
            "default" * (layer in chosen),
        )
        for layer in found
    ]
    return Outcome(
        {"layers": [asdict(layer) | {"default": layer in chosen} for layer in found]},
        table([("layer", "grid", "channels", ""), *rows]),
    )
