"""Stand-ins for slow modules, for annotations in code that must be quick to import.

A module is imported only if such an annotation is evaluated, as `typing.get_type_hints` does.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Image", "distributed", "mpl_figure", "np", "torch"]

if TYPE_CHECKING:
    import distributed
    import matplotlib.figure as mpl_figure
    import numpy as np
    import torch
    from PIL import Image
else:

    class _LazyModule:
        def __init__(self, name: str) -> None:
            self._name = name

        def __getattr__(self, attribute: str) -> object:
            if attribute.startswith("_"):  # Tools that inspect a module's globals ask for these.
                raise AttributeError(attribute)
            return getattr(import_module(self._name), attribute)

    distributed, np, torch, Image = map(_LazyModule, ("distributed", "numpy", "torch", "PIL.Image"))
    mpl_figure = _LazyModule("matplotlib.figure")
