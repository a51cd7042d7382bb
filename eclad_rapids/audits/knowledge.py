"""What an audit knows beyond its run: the references, the user's words and the user's suspects."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from eclad_rapids._progress import log
from eclad_rapids.audits.request import Details
from eclad_rapids.errors import InputError, RunError, require_known
from eclad_rapids.experiments.suspects import Suspect, is_code, open_suspect
from eclad_rapids.options.checks import AuditChoices
from eclad_rapids.options.declaration import warn_if_given
from eclad_rapids.references.files import AUTO, HOW_TO_GET, NONE, chosen, find_references
from eclad_rapids.references.names import Glossary
from eclad_rapids.references.vocabulary import BUILT_IN, class_words, phrase, read_vocabulary
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import MISSING, SUSPECT, USED, thing_key
from eclad_rapids.verdicts.policy import Policy, absolute_source

_IN_PYTHON = "<Python>.py:function"


class Knowledge(NamedTuple):
    """Holds it, with the `details` from which a later audit takes the same."""

    glossary: Glossary | None
    suspects: list[Suspect]
    details: dict[str, Any]

    def request(self) -> dict[str, Any]:
        """Return what of it decides the measurements."""
        glossary = self.glossary
        words = glossary and [glossary.files.fingerprint, *glossary.class_words]
        return {
            "references": words and [words, self.details["vocabulary"]],
            "suspects": [[each.name, each.fingerprint] for each in self.suspects],
        }


def refuse_bad_knowledge(options: AuditChoices, policy: Policy) -> None:
    """Refuse the mistakes that show without a run."""
    for name, source in _given_suspects(options, policy).items():
        if source:
            open_suspect(name, source, None)
    _own_words({}, options)
    if chosen(options.references) != AUTO:
        find_references(options.references)


def knowledge_for(
    run: StoredRun, earlier: Details, options: AuditChoices, policy: Policy
) -> Knowledge:
    """Open what the options name. The last audit's words and suspects are kept."""
    described, vocabulary = _own_words(earlier, options)
    try:
        require_known(options.describe or (), run.plan.class_names, "class")
    except InputError as error:
        raise InputError(f"--describe does not fit this run. {error}") from None
    glossary, state = None, NONE
    try:
        if (files := find_references(options.references)) is not None:
            words = class_words(run.plan.class_names, described)
            glossary, state = Glossary(files, read_vocabulary(BUILT_IN) | vocabulary, words), USED
    except RunError as error:
        log.warning("%s So parts and marks go untested. %s", error, HOW_TO_GET)
        state = MISSING
    if state == NONE:
        for name in ("describe", "vocabulary"):
            warn_if_given(options, name, "with --references none")
    suspects, sources = open_suspects(run, earlier, options, policy)
    details = {"describe": described, "vocabulary": vocabulary, "suspects": sources}
    return Knowledge(glossary, suspects, details | {"references": state})


def _own_words(earlier: Details, options: AuditChoices) -> tuple[dict[str, str], dict[str, str]]:
    """Return the words for the classes, and those that are added to the vocabulary."""
    given = {str(name): phrase(text) for name, text in (options.describe or {}).items()}
    vocabulary = earlier.get("vocabulary", {})
    if options.vocabulary is not None:
        vocabulary = read_vocabulary(Path(options.vocabulary))
    return earlier.get("describe", {}) | given, vocabulary


def _given_suspects(options: AuditChoices, policy: Policy) -> dict[str, Any]:
    """Return the suspects that this very call names, which alone may run code."""
    given = {
        phrase(name): source if callable(source) else source and absolute_source(source, Path())
        for name, source in (options.suspect or {}).items()
    }
    return {**(policy.suspects if options.policy is not None else {}), **given}


def open_suspects(
    run: StoredRun, earlier: Details, options: AuditChoices, policy: Policy
) -> tuple[list[Suspect], dict[str, str]]:
    """Open the suspects, and list all their sources. A kept one that is not opened is untested."""
    given = _given_suspects(options, policy)
    every: Mapping[str, Any] = {**earlier.get("suspects", {}), **policy.suspects, **given}
    sources = {name: source for name, source in every.items() if source}
    keys = {thing_key(SUSPECT, name) for name in sources}
    if len(keys - {SUSPECT}) < len(sources):
        raise InputError("Each suspect needs a name with letters or digits that no other one has.")
    listed = {each.partition(":")[0] for each in policy.fail_on if each.startswith(f"{SUSPECT}-")}
    if missing := sorted(listed - keys):
        raise InputError(f"The policy fails on {missing[0]}, so add that to its [suspects].")
    suspects = []
    for name, source in sources.items():
        try:
            if name not in given and is_code(source):
                raise InputError("It is a function, and a store is never allowed to run code.")
            suspects.append(open_suspect(name, source, run))
        except InputError as error:
            if name in given:
                raise
            log.warning("The last audit's suspect %s goes untested. %s", name, error)
    texts = {name: _IN_PYTHON if callable(source) else source for name, source in sources.items()}
    return [each for each in suspects if each is not None], texts
