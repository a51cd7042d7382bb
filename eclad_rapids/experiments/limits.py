"""Every limit that a verdict depends on. A policy can set them, and an audit stores them."""

import math
from dataclasses import dataclass

from eclad_rapids.runs.summary import HANDFUL


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Holds the limits. An *effect* is a share of the way from one class to the other."""

    false_alarm_rate: float = 0.05  # over all tests together
    min_units: int = HANDFUL  # independent images, for one test
    first_pairs: int = 16  # in a test's first round; each further round doubles them
    max_pairs: int = 256
    max_partners: int = 4  # with which one image is paired, if there are too few for `max_pairs`

    min_effect: float = 0.2  # of an aspect, in the weaker direction
    smallest_effect: float = 0.1  # of a region; any less counts as none
    min_flips: float = 0.25  # beyond the sham's, in the stronger direction
    many_flips: float = 0.5  # enough even if the way back is weak
    max_sham_flips: float = 0.25  # Beyond this, the seam itself decides the answer.
    fragile_from: float = 0.2  # of the answers, which padding, zoom or resizing changes
    in_frame_from: float = 1 / 3  # the share of a thing from which it moves with the frame
    some_clear_frames: float = 0.2  # of the pairs

    thing_flips: float = 0.2  # beyond the sham's, from which a foreign thing is a shortcut
    defines_from: float = 0.75  # A mark on this share of a class may be what makes it that class.
    left_over: float = 0.4  # of an edit's effect, below which what was evened out explains it

    max_artefact_area: float = 0.25  # A larger concept overlaps itself and the frame anywhere.
    same_place: float = 0.7
    at_edge: float = 0.85
    same_pixels: float = 0.75
    same_pixels_margin: float = 0.25  # over the best match in an image of another class
    outside_found: float = 0.75
    on_masks: float = 0.85

    evidence_outside: float = 0.5  # of a class's evidence, without --fail-above
    min_mask_gain: float = 0.1  # of an image's own mask over the others', in the share of evidence
    most_survive: float = 0.75  # of the answers, without the marked region; set on tiles
    some_survive: float = 0.5
    min_overlap: float = 0.5  # of what a segmenter or detector finds with the masks

    predicts_from: float = 0.5  # a class's share of hits, less the share of false alarms
    predictor_chance: float = 0.001
    many_twins: float = 0.01  # as a share of the images
    confounded_from: float = 0.25  # for both the explained share of variance and the concept's |RI|
    stable_from: float = 0.5  # for the lower bound of |RI| as a share of it, and the IoU over seeds

    max_repair_loss: float = 0.15  # by which a repair's worst group may lie below the groups' mean

    @property
    def rounds(self) -> int:
        return 1 + math.ceil(math.log2(self.max_pairs / self.first_pairs))

    def chance_for_each(self, n_tests: int) -> float:
        """Share the false alarms out among the tests and their rounds, as Bonferroni does."""
        return self.false_alarm_rate / max(1, n_tests) / self.rounds
