"""A user's own standard: limits, floors, expected causes, suspects, and what fails the gate."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from eclad_rapids._files import StrPath, read_toml
from eclad_rapids.checks.finding import DOUBT, SHORTCUT
from eclad_rapids.errors import InputError, require_known
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.runs.review import tidy_name
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.runs.things import THING_KINDS
from eclad_rapids.verdicts.subjects import FIGURES, finding_ids

_KEYS = ("fail_on", "expected", "limits", "floors", "suspects")
_OF_THINGS = tuple(f"{kind}-" for kind in THING_KINDS)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """Holds a policy. The default one has the usual limits, and nothing else."""

    name: str | None = None  # of its file
    fail_on: tuple[str, ...] = ()  # outcomes, and the ids of findings
    expected: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    floors: Mapping[str, float] = field(default_factory=dict)  # by figure, for every class
    class_floors: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    suspects: Mapping[str, str] = field(default_factory=dict)  # as `--suspect` takes them

    @classmethod
    def read(cls, path: Path) -> "Policy":
        """Read a TOML file, and refuse anything in it that would have no effect."""
        document = read_toml(path, "--policy")
        try:
            if not document:  # A failed copy leaves such a file, and would switch the gate off.
                raise InputError("It is empty. If you want no policy, write `fail_on = []` in it.")
            require_known(document, _KEYS, "key")
            floors = _table(document, "floors")
            by_class = {name: each for name, each in floors.items() if isinstance(each, dict)}
            return cls(
                name=path.name,
                fail_on=_ids(document, "fail_on"),
                expected=_ids(document, "expected"),
                limits=_limits(_table(document, "limits")),
                floors=_floors({name: floors[name] for name in floors if name not in by_class}),
                class_floors={name: _floors(each) for name, each in by_class.items()},
                suspects=_suspects(_table(document, "suspects"), path.parent),
            )
        except InputError as error:
            raise InputError(f"Cannot use {path}. {error}") from None

    @classmethod
    def of_audit(cls, details: Mapping[str, Any]) -> "Policy":
        """Return the policy that an audit was made with. An older one has the default."""
        if (stored := details.get("policy")) is None:
            return cls()
        known = {each.name for each in fields(Limits)}
        limits = Limits(**{name: v for name, v in stored["limits"].items() if name in known})
        lists = {name: tuple(stored[name]) for name in ("fail_on", "expected")}
        return cls(**stored | lists | {"limits": limits})

    def as_json(self) -> dict[str, Any]:
        return asdict(self) | {"fail_on": list(self.fail_on), "expected": list(self.expected)}

    def floors_of(self, name: str) -> dict[str, float]:
        """Return one class's floors. The accuracy's common floor is for all images together."""
        common = {figure: floor for figure, floor in self.floors.items() if figure != "accuracy"}
        return common | dict(self.class_floors.get(name, {}))

    def require_fit(self, run: StoredRun) -> None:
        """Refuse a policy that names a finding, a class or a figure that a run cannot have."""
        ids, table = finding_ids(run), run.answers.performance()
        # Which things there are is not known before they have been sought.
        ids += [each for each in (*self.expected, *self.fail_on) if each.startswith(_OF_THINGS)]
        try:
            require_known(self.expected, ids, "finding")
            require_known(self.fail_on, [SHORTCUT, DOUBT, *ids], "outcome or finding")
            require_known(self.class_floors, table.index, "class")
            for floors in (self.floors, *self.class_floors.values()):
                require_known(floors, table.columns.intersection(FIGURES), "figure")
        except InputError as error:
            raise InputError(f"The policy {self.name} does not fit this run. {error}") from None


def _table(document: dict[str, Any], key: str) -> dict[str, Any]:
    if not isinstance(table := document.get(key, {}), dict):
        raise InputError(f"{key} must be a table, which starts with the line [{key}].")
    return table


def _ids(document: dict[str, Any], key: str) -> tuple[str, ...]:
    given = document.get(key, [])
    ids = [given] if isinstance(given, str) else given
    if not isinstance(ids, list) or not all(isinstance(each, str) for each in ids):
        raise InputError(f"{key} must be a list of names in quotation marks, not {given!r}.")
    return tuple(map(tidy_name, ids))


def absolute_source(source: StrPath, folder: Path) -> str:
    """Make a suspect's path absolute. A function's name stays at its end."""
    return str((folder / Path(source).expanduser()).absolute())


def _suspects(table: dict[str, Any], folder: Path) -> dict[str, str]:
    if wrong := [
        name for name, source in table.items() if not (source and isinstance(source, str))
    ]:
        raise InputError(
            f'A suspect takes a path in quotation marks, as in {wrong[0]} = "mark.png".'
        )
    return {tidy_name(name): absolute_source(source, folder) for name, source in table.items()}


def _floors(table: dict[str, Any]) -> dict[str, float]:
    require_known(table, FIGURES, "figure")
    for name, value in table.items():
        if type(value) not in (int, float) or not 0 <= value <= 1:
            raise InputError(f"The floor of {name} must be a number from 0 to 1, not {value!r}.")
    return table


def _limits(table: dict[str, Any]) -> Limits:
    defaults = asdict(Limits())
    require_known(table, defaults, "limit")
    for name, value in table.items():
        if isinstance(defaults[name], int):
            if type(value) is not int or not 2 <= value <= 100_000:
                raise InputError(f"{name} must be a whole number from 2 to 100000, not {value!r}.")
        elif type(value) not in (int, float) or not 0 < value <= 1:
            raise InputError(f"{name} must be a share above 0 and up to 1, not {value!r}.")
    limits = Limits(**table)
    if not limits.min_units <= limits.first_pairs <= limits.max_pairs:
        raise InputError(
            f"min_units, first_pairs and max_pairs are {limits.min_units}, {limits.first_pairs} "
            f"and {limits.max_pairs}. Make each at least as large as the one before."
        )
    return limits
