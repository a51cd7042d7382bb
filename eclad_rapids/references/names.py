"""Choosing the word for a meaning, and judging whether that belongs to a class."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from eclad_rapids.references.files import ReferenceFiles
from eclad_rapids.references.vocabulary import FLAWS, MARKS, PEOPLE

_SURE_FROM = 0.05  # the best word's lead over a typical one
_USUAL_WORDS, _USUAL_FROM = 4, 0.035
_FLAW_NEAR_FROM = 0.8
_RIVAL, _MARGIN = 7, 0.3  # The word of this rank must trail by that share of the lead.


class Glossary(NamedTuple):
    """Holds what a worker needs in order to name things."""

    files: ReferenceFiles
    vocabulary: Mapping[str, str]  # each word's group
    class_words: tuple[str, ...]


class Reading(NamedTuple):
    """Holds what the reference makes of one region."""

    word: str
    group: str  # of the vocabulary
    is_sure: bool
    fit: float  # of the word, over that of a typical word
    class_fit: float  # the same for the words of the region's class


@dataclass(frozen=True)
class Lexicon:
    """Holds the meanings of the vocabulary and of the classes."""

    vocabulary: Mapping[str, str]
    words: np.ndarray  # (word, feature)
    classes: np.ndarray  # (class, feature)

    @cached_property
    def _is_human(self) -> np.ndarray:
        return np.equal(list(self.vocabulary.values()), PEOPLE)

    @cached_property
    def _is_person(self) -> np.ndarray:
        """Flags the classes whose nearest word is one for people."""
        return self._is_human[(self.classes @ self.words.T).argmax(axis=1)]

    def fits(self, meanings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return how much better each word, and each class, fits than the median word does.

        A class such as "pedestrian" fits wherever a word for people does, such as "clothes".
        """
        of_words, of_classes = meanings @ self.words.T, meanings @ self.classes.T
        of_people = of_words.max(axis=-1, keepdims=True, where=self._is_human, initial=-1)
        of_classes = np.where(self._is_person, np.maximum(of_classes, of_people), of_classes)
        typical = np.median(of_words, axis=-1, keepdims=True)
        return of_words - typical, of_classes - typical

    def usual_words(self, meanings: np.ndarray) -> np.ndarray:
        """Return the positions of the few words that fit nearly every class's mean image."""
        fits = np.quantile(self.fits(meanings)[0], 0.25, axis=0, method="lower")
        fits[[group == MARKS for group in self.vocabulary.values()]] = 0
        best = np.argsort(-fits)[:_USUAL_WORDS]
        return best[fits[best] >= _USUAL_FROM]

    def read(self, meaning: np.ndarray, target: int, usual: np.ndarray) -> Reading:
        """Choose the best word. A `usual` one says nothing, as "a lesion" does of any X-ray."""
        fits, class_fits = self.fits(meaning)
        words, groups = zip(*self.vocabulary.items(), strict=True)
        best = int(fits.argmax())
        fit, rival = float(fits[best]), np.sort(fits)[-_RIVAL]
        is_sure = bool(fit >= _SURE_FROM and rival <= (1 - _MARGIN) * fit and best not in usual)
        if groups[best] != FLAWS:  # A real blowhole is taken for a screw, with "a hole" close by.
            is_sure &= bool(fits[np.equal(groups, FLAWS)].max(initial=0) < _FLAW_NEAR_FROM * fit)
        return Reading(words[best], groups[best], is_sure, fit, float(class_fits[target]))
