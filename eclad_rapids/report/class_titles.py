"""What a page calls the classes: "bee", where ImageNet's folder is named n02206856."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from eclad_rapids._formatting import distinct
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import SECTION

_IMAGENET_OUTPUTS = 1000
_QUOTED = re.compile("(?<=“)[^“”]*(?=”)")


@dataclass(frozen=True)
class ClassTitles:
    """Holds the titles that differ from the names, and further words that a search should find."""

    titles: Mapping[str, str] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, run: StoredRun) -> "ClassTitles":
        plan, described = run.plan, (run.attributes.get(SECTION) or {}).get("describe") or {}
        if run.attributes["model"]["n_outputs"] != _IMAGENET_OUTPUTS:
            return cls(synonyms=described)
        from eclad_rapids.models.classes import imagenet_outputs, imagenet_synonyms

        pairs = zip(plan.class_names, plan.class_outputs, strict=True)
        if not all(k in imagenet_outputs(name) or name.endswith(f"({k})") for name, k in pairs):
            return cls(synonyms=described)
        names, known = map(plan.output_name, range(_IMAGENET_OUTPUTS)), imagenet_synonyms()
        words = distinct([each[1] for each in known], [f" ({each[0]})" for each in known])
        rows = list(zip(names, words, known, strict=True))
        return cls(
            {n: title for n, title, each in rows if n == each[0] or n not in plan.class_names},
            {name: ", ".join(map(str.strip, [each[0], *each[2:]])) for name, _, each in rows}
            | described,
        )

    def __call__(self, text: str) -> str:
        """Put a title in place of a class's name, or of each one that a sentence quotes."""
        if not self.titles:
            return text
        return self.titles.get(text) or _QUOTED.sub(lambda x: self.titles.get(x[0], x[0]), text)
