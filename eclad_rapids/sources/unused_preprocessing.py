"""Warning of preprocessing options that make no difference to the images at hand."""

import numpy as np

from eclad_rapids._progress import log
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.options.shared import PreprocessingOptions
from eclad_rapids.sources.selection import readable_sample
from eclad_rapids.sources.source import Source

_IMAGES_TO_LOOK_AT = 16


def warn_of_unused_preprocessing(options: PreprocessingOptions, images: Source) -> None:
    """Warn of each preprocessing option that was given but cannot affect these images."""
    names: list[str] = [
        n for n in ("crop", "interpolation", "intensity_range") if n in options.preprocessing_given
    ]
    if options.size is not None and np.not_equal(options.size, images.preprocessing.size).any():
        names.append("size")
    if names and images.location is None and images.picture(0) is None:
        for name in names:
            warn_if_given(options, name, "on a Dataset's float tensors, which are used as they are")
    elif options.intensity_range is not None:
        sampled = readable_sample(images, _IMAGES_TO_LOOK_AT).values()
        if all(each.pixels.dtype == np.uint8 for each in sampled):
            log.warning(
                "--intensity-range has no effect on images of 8 bits, such as all %d that were "
                "looked at.",
                len(sampled),
            )
