"""Find the visual concepts that an image model uses, where they are and how much they matter.

The names in `__all__` are the public interface. Every submodule is private. The examples in their
docstrings follow these lines:

>>> import timm
>>> import eclad_rapids as eclad
>>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
>>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
>>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
"""

import lazy_loader

# Each name in __init__.pyi is imported on first use, so that `eclad --help` does not wait.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
