"""`check_data`: the checks that need no model."""

from dataclasses import fields

from eclad_rapids.api.check import checked
from eclad_rapids.api.results.audit import Audit
from eclad_rapids.models.no_model import NoModel
from eclad_rapids.options.checks import DATA_SUFFIX, CheckDataOptions, CheckOptions
from eclad_rapids.options.choices import NO_METHOD
from eclad_rapids.options.signatures import takes_options


@takes_options(CheckDataOptions)
def check_data(options: CheckDataOptions) -> Audit:
    """Look for what could mislead a model in some data, before there is a model.

    That is twins, conflicting labels, leaks between splits, and the properties, columns, marks and
    parts that go with a class. Calling it again resumes, or returns the stored result.

    Returns
    -------
    Audit
        The verdict, which is "doubt" or "none-found", and the findings behind it.

    Examples
    --------
    >>> result = eclad.check_data(data, out="data.zarr", overwrite=True)
    >>> result.run.performance["images"].to_dict()
    {'A': 4, 'B': 4}
    """
    given = {field.name: getattr(options, field.name) for field in fields(options)}
    return checked(CheckOptions(NoModel(), method=NO_METHOD, **given), DATA_SUFFIX)  # type: ignore[arg-type]
