"""Listing a run's images by what they show and how the model answers."""

import numpy as np
import pandas as pd

from eclad_rapids.api.results.run import reopen_run
from eclad_rapids.options.reviews import FindInRunOptions, FindOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.runs.find import find_images
from eclad_rapids.runs.stored_run import StoredRun


@takes_options(FindInRunOptions)
def find(options: FindInRunOptions) -> pd.DataFrame:
    """List a run's images by concept, words, class, error or confidence, as `Run.find` does.

    Returns
    -------
    pandas.DataFrame
        The table that `Run.find` describes.

    Examples
    --------
    >>> len(eclad.find("run.zarr", class_="A", out="images.csv", overwrite=True))
    4
    """
    return find_in(reopen_run(options.run), options)


def find_in(run: StoredRun, options: FindOptions) -> pd.DataFrame:
    """Do as `find`, in a run that is already open."""
    return find_images(run, options, _text_scores)


def _text_scores(run: StoredRun, options: FindOptions, wanted: np.ndarray) -> np.ndarray:
    from eclad_rapids.references.text_search import text_scores  # No other search needs PyTorch.

    return text_scores(run, options, wanted)
