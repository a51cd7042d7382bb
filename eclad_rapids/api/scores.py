"""`consistency` and `fairness`: two scores that compare models."""

from eclad_rapids.api.results.scores import Consistency, Fairness
from eclad_rapids.options.scores import ConsistencyOptions, FairnessOptions
from eclad_rapids.options.signatures import takes_options
from eclad_rapids.scores.consistency import score_consistency
from eclad_rapids.scores.fairness import score_fairness


@takes_options(ConsistencyOptions)
def consistency(options: ConsistencyOptions) -> Consistency:
    """Score how well five attribution methods agree about a classifier or a Faster R-CNN.

    An attribution method makes a map of how much each pixel matters. The score is the mean cosine
    between the five maps. Calling again with the same arguments resumes the work.

    Returns
    -------
    Consistency
        The score, and the maps behind it.

    Examples
    --------
    >>> result = eclad.consistency(model, data, size=48, steps=4, overwrite=True)
    >>> 0 <= result.baseline <= result.score <= 1
    True
    """
    return Consistency(score_consistency(options))


@takes_options(FairnessOptions)
def fairness(options: FairnessOptions) -> Fairness:
    """Score whether a classifier or a Faster R-CNN leans to one concept over another.

    You define each concept by example pictures, so the data needs no labels for them. Calling
    again with the same arguments resumes the work.

    Returns
    -------
    Fairness
        A score and a verdict for each pair of concepts.

    Examples
    --------
    >>> colours = eclad.synthesize("colorGB", "colours", per_class=10, size=48)
    >>> result = eclad.fairness(model, data, colours, size=48, label="0", overwrite=True)
    >>> len(result.pairs)
    1
    """
    return Fairness(score_fairness(options), fail_beyond=options.fail_beyond)
