"""`find`: `Run.find` for a run or the path of its store."""

import pandas as pd

from eclad_rapids.options.reviews import FindInRunOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.runs.find import find_images
from eclad_rapids.runs.run import reopen_run


@takes_options(FindInRunOptions)
def find(options: FindInRunOptions) -> pd.DataFrame:
    """List a run's images by concept, class, error or confidence, as `Run.find` does.

    Returns
    -------
    pandas.DataFrame
        The table that `Run.find` describes.

    Examples
    --------
    >>> import timm
    >>> import eclad_rapids as eclad
    >>> data = eclad.synthesize("AB", "letters", per_class=4, size=48)
    >>> model = timm.create_model("resnet10t", num_classes=2)  # Use your trained model here.
    >>> run = eclad.extract(model, data, size=48, n_concepts=3, out="run.zarr", overwrite=True)
    >>> len(eclad.find("run.zarr", class_="A", out="images.csv", overwrite=True))
    4
    """
    return find_images(reopen_run(options.run), options)
