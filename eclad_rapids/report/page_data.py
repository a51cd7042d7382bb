"""The data from which a report's scripts build its concepts, its cases and its review."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from eclad_rapids._formatting import percent
from eclad_rapids.report import pictures
from eclad_rapids.report.case_choice import (
    choose_cases,
    class_examples,
    concept_examples,
    unsure_answers,
)
from eclad_rapids.report.case_drawing import draw_case, error_paths, found_path
from eclad_rapids.report.case_pictures import CasePictures
from eclad_rapids.report.class_titles import ClassTitles
from eclad_rapids.report.stored_pairs import StoredPairs, Variant
from eclad_rapids.runs import wording
from eclad_rapids.runs.examples import WHOLE_IMAGE
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.summary import is_present
from eclad_rapids.tasks.box_answers import BoxAnswers
from eclad_rapids.tasks.task import Task
from eclad_rapids.verdicts.review_draft import MAX_NAME_LENGTH
from eclad_rapids.verdicts.review_file import review_document
from eclad_rapids.verdicts.stored import SECTION
from eclad_rapids.verdicts.subjects import finding_ids

# These bound the page's size, however many classes and concepts there are.
_MAX_CONCEPTS, _MAX_CLASSES_PER_CONCEPT, _MAX_CONCEPTS_PER_CASE = 3000, 4, 30
_DRAWING_OVERHEAD = 200  # bytes for the keys and numbers of one case's drawing
_THREADS = min(8, os.cpu_count() or 1)


class PageData:
    """Builds the page's data. `content` lacks the cases' pictures until `draw_cases` is called."""

    def __init__(
        self, run: StoredRun, pairs: StoredPairs, titles: ClassTitles, count: int, data: Any
    ) -> None:
        self._run, self._pairs, self._titles = run.merged, pairs, titles
        self._summary = self._run.summary
        self._examples, self._image_classes = self._run.examples(), run.classes()
        self._order = self._summary.report_order[:_MAX_CONCEPTS].tolist()
        self.pictures = CasePictures(run, data)

        is_available = self.pictures.is_available()
        self._concepts_of_class = self._group_concepts(run)
        of_classes = class_examples(self._run, self._concepts_of_class, is_available)
        concepts = [self._concept(concept) for concept in self._order]
        lacking = {each["number"]: each for each in concepts if not each["examples"]}
        taken = {image for images in of_classes for image in images}
        for number, image in concept_examples(self._run, [*lacking], taken, is_available).items():
            lacking[number]["examples"] = [image]
        self._shown_for: dict[int, list[int]] = {}
        for concept in concepts:
            for image in concept["examples"]:
                self._shown_for.setdefault(image, []).append(concept["number"])
        examples = {*self._shown_for, *self._examples.images_of(WHOLE_IMAGE)}.union(*of_classes)
        chosen = choose_cases(self._run, examples, count, is_available)
        self._cases = self._describe_cases(np.array(chosen))
        self.content: dict[str, Any] = {
            "review": review_document(run),
            "fileStem": re.sub(r"[^\w.]+", "-", run.path.stem).strip("-") + "-review",
            "nConcepts": run.n_concepts,
            # The ids themselves would be as many as the kinds times the classes.
            "findingWords": sorted({word for x in finding_ids(run) for word in x.split(":", 1)}),
            "words": _page_words(run.plan.task),
            "maxNameLength": MAX_NAME_LENGTH,
            "grid": list(run.plan.preprocessing.size),
            "colours": pictures.hex_colours(run.summary.ranking),
            "concepts": concepts + [self._part(run, part) for part in run.review.merges],
            "classes": self._classes(run, of_classes),
            "cases": self._cases,
        }

    def _group_concepts(self, found: StoredRun) -> list[list[int]]:
        """List for each class the concepts that seem to speak for it, or have a part that does.

        One that lies only in the model's mistakes goes to the class of most of those images.
        """
        groups: list[dict[int, None]] = [{} for _ in self._summary.class_names]
        for concept in self._order:
            for part in (concept, *found.review.parts(concept)):
                position, presence = found.summary.claimed_class(part), found.summary.presence[part]
                if position is not None and presence.any():
                    groups[position if presence[position] else presence.argmax()][concept] = None
        return list(map(list, groups))

    def _concept(self, concept: int) -> dict[str, Any]:
        summary = self._summary
        shown = summary.classes_to_show(concept)[:_MAX_CLASSES_PER_CONCEPT].tolist()
        place = {position: i for i, position in enumerate(shown)}
        examples = self._examples.images_of(concept)
        examples.sort(key=lambda image: place.get(self._image_classes[image], len(place)))
        areas = (
            f"{percent(summary.area[concept, k])} of “{summary.class_names[k]}”" for k in shown
        )
        details = wording.details(summary, concept)
        if summary.task.has_answers:
            details = f"Importance {summary.importance[concept]:z.2f}. {details}"
        if suggested := self._run.suggested_names.get(concept):
            details = f"It may be {suggested}. {details}"
        pair = self._pairs.by_concept.get(summary.measured_as(concept), [])
        return {
            "number": concept,
            "headline": self._titles(wording.headline(summary, concept)),
            "details": self._titles(details),
            "areas": self._titles(", ".join(areas)),
            "matters": bool(summary.matters(concept)),
            "examples": examples,
            "pair": [x | {"answer": self._titles(x["answer"])} for x in map(Variant.figure, pair)],
        }

    def _part(self, found: StoredRun, part: int) -> dict[str, Any]:
        """Describe a merged part, for the card that it gets if the reader separates it."""
        headline = self._titles(wording.headline(found.summary, part))
        details = self._titles(wording.details(found.summary, part))
        return {"number": part, "headline": headline, "details": details, "examples": []}

    def _classes(self, found: StoredRun, examples: list[list[int]]) -> list[dict[str, Any]]:
        """Describe the classes. Those of the first concepts come first."""
        run, names = self._run, self._summary.class_names
        facts = run.answers.class_facts()
        without_evidence = set(run.no_local_evidence)
        parts: dict[int | None, list[int]] = {}
        for part in run.review.merges:
            parts.setdefault(found.summary.claimed_class(part), []).append(part)
        rank = {concept: place for place, concept in enumerate(self._order)}
        rows = [
            {
                "name": self._titles(name),
                "synonyms": self._titles.synonyms.get(name, ""),
                "facts": facts[k],
                "concepts": self._concepts_of_class[k] + parts.get(k, []),
                "examples": examples[k],
                "hasNoEvidence": name in without_evidence,
            }
            for k, name in enumerate(names)
        ]
        return sorted(
            rows,
            key=lambda row: min((rank.get(n, np.inf) for n in row["concepts"]), default=np.inf),
        )

    def _describe_cases(self, images: np.ndarray) -> list[dict[str, Any]]:
        run, store = self._run, self._run.store
        names, confidence, is_wrong = (
            store.read("image_name"),
            run.answers.confidence(),
            run.is_wrong(),
        )
        labels, answers = run.answers.label_texts(images), run.answers.answer_texts(images)
        task, groups = run.plan.task, run.groups()[images].tolil().rows
        shown = task.confidence_text
        sizes, splits, concepts = store.read("image_size"), run.splits(), self._concepts_in(images)
        behind = np.full(len(names), -1)
        if run.attributes.get(SECTION):
            behind = store.read(f"{SECTION}/error_concept")
        explained = store.read("evidence_class") if run.traits.has_evidence_maps else None

        def named(classes: Any) -> list[str]:
            positions = (k for k in np.ravel(classes).tolist() if k >= 0)
            return [self._titles(run.plan.class_names[k]) for k in positions]

        errors = run.answers.error_texts(images)
        outcomes = np.select([is_wrong, unsure_answers(run)], ["wrong", "unsure"], "right")
        return [
            {
                "id": i,
                "name": str(names[i]),
                "label": self._titles(labels[row] or "no label") if task.is_labelled else None,
                "groups": named(groups[row]),
                "predicted": self._titles(answers[row] or "nothing") if task.has_answers else None,
                "confidence": None if np.isnan(confidence[i]) else shown(confidence[i]),
                "outcome": str(outcomes[i]),
                "errors": self._titles(errors[row]) or None,
                "split": None if splits is None else splits.iloc[i] or "(empty)",
                "ownSize": sizes[i][::-1].tolist(),
                "concepts": concepts[i],
                "behind": None if behind[i] < 0 else run.review.whole(int(behind[i])),
                "evidenceFor": None if explained is None else "” and “".join(named(explained[i])),
            }
            for row, i in enumerate(images.tolist())
        ]

    def _concepts_in(self, images: np.ndarray) -> dict[int, list[int]]:
        """List the concepts in each image: those that it is an example of, then by rank."""
        order, found = np.array(self._order, int), {}
        for rows, counts in self._run.areas():
            for image in images[(rows.start <= images) & (images < rows.stop)].tolist():
                (own,) = counts[[image - rows.start]].toarray()
                present = order[is_present(own[order], self._run.plan)].tolist()
                first = [each for each in self._shown_for.get(image, ()) if own[each]]
                found[image] = list(dict.fromkeys(first + present))[:_MAX_CONCEPTS_PER_CASE]
        return found

    def draw_cases(self, room: int) -> None:
        """Add the cases' pictures, in about `room` bytes. Drop the cases that have none."""
        run, by_image = self._run, {case["id"]: case for case in self._cases}
        each = room // len(by_image) - _DRAWING_OVERHEAD
        images, size = np.array(sorted(by_image)), run.plan.preprocessing.size

        def draw_block(block: int) -> None:
            here, rows = images[run.plan.indices_in_block(block, images)], run.plan.rows(block)
            maps = run.store.read("evidence", rows) if run.traits.has_evidence_maps else None
            is_spatial = run.plan.task.is_spatial
            found = dict(zip(here, run.found_classes(here), strict=True)) if is_spatial else {}
            for image, regions in run.regions_of(here):
                if (picture := self.pictures.picture(image)) is not None:
                    evidence = None if maps is None else maps[image - rows.start]
                    case = by_image[image]
                    path = found_path(found[image], each) if is_spatial else ""
                    case |= draw_case(
                        picture, regions, case["concepts"], evidence, each - len(path)
                    )
                    if path:
                        case["found"] = path
                    if isinstance(run.answers, BoxAnswers):
                        case |= error_paths(run.answers.tables["errors"], image, size)

        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(draw_block, run.plan.blocks_holding(images)))
        self._cases[:] = [case for case in self._cases if "src" in case]
        self.pictures.warn()

    def census(self) -> dict[str, tuple[int, int]]:
        """Count all images, the wrong ones and the unsure ones: in the page, and in the run."""
        is_wrong, is_unsure = self._run.is_wrong(), unsure_answers(self._run)
        images = [case["id"] for case in self._cases]
        kinds = {"all": np.ones_like(is_wrong), "wrong": is_wrong, "unsure": is_unsure}
        return {kind: (int(is_so[images].sum()), int(is_so.sum())) for kind, is_so in kinds.items()}


def _page_words(task: Task) -> dict[str, Any]:
    """Return the words for the page's scripts. `outcomes` has those that the task can have."""
    outcomes = task.words.outcomes if task.is_labelled and task.has_model else ()
    return {
        "noun": task.words.noun,
        "nouns": task.words.nouns,
        "outcomes": {outcome: mark for outcome, mark, _ in outcomes},
        "filters": [(outcome, title) for outcome, _, title in outcomes],
        "confidence": task.words.confidence,
        "showsEveryAnswer": not task.has_one_label,
        "hasAnswers": task.has_answers,
    }
