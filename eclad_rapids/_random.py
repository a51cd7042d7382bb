"""Independent streams of random numbers, one for each use."""

from enum import IntEnum, unique

import numpy as np


@unique
class Stream(IntEnum):
    """What random numbers are drawn for. Changing a value would change users' results."""

    IMAGE_DRAW = 1
    SAMPLED_PIXELS = 2
    KMEANS_SEEDING = 3
    MINIBATCH_ORDER = 4
    WHOLE_IMAGE_EXAMPLES = 5
    TRAINING_SPLIT = 6
    ACE_RANDOM_IMAGES = 7
    ACE_CAVS = 8
    SHAPLEY_ORDERS = 9
    CONCEPTSHAP_WEIGHTS = 10
    CONCEPTSHAP_SPLIT = 11
    SHUFFLED_MAPS = 12
    CONSISTENCY_BOOTSTRAP = 13
    FAIRNESS_CAVS = 14
    FAIRNESS_BOOTSTRAP = 15
    IMPORTANCE_BOOTSTRAP = 17
    FOCUS_PIXELS = 18
    REFERENCE_IMAGES = 19
    CLUSTERED_IMAGES = 20
    TESTED_IMAGES = 21
    SHAM_PLACES = 22
    TWIN_HASHES = 24
    REPORT_CASES = 25
    REPAIR_DONORS = 26
    REPAIR_STEPS = 27
    REPAIR_PROOF = 28
    REPAIR_CHECKED_IMAGES = 29
    AUC_IMAGES = 31
    PART_TOKENS = 32
    DRAWN_MARKS = 33
    SUSPECT_PLACES = 34
    REPAIR_FINDERS = 35
    REPAIR_PAIRS = 36
    REPAIR_FOLDS = 37


def random_generator(seed: int, stream: Stream, *positions: int) -> np.random.Generator:
    """Return a stream's generator. `positions` give each image or class a generator of its own."""
    return np.random.default_rng([seed, stream, *positions])
