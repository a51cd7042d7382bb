"""A page's commands and links, which work from the folder that the page lies in."""

import os
import re
import shlex
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from eclad_rapids._remote import origin_of
from eclad_rapids.report.pages import default_report_path
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.verdicts.stored import recorded_in_training

# A finding's advice leaves the store out, as in "run `eclad repair --flagged` on this store".
_COMMAND = re.compile(
    r"""`(eclad(?: (?:[^\s`'"\\]|'[^'`]*'|"'")+)+)`(?: on (?:this|the fresh check's) store)?"""
)
_TAKE_A_STORE = ("audit", "compare", "find", "info", "repair", "report", "review")
_BLANKS = ("FOLDER", "TRAINING_IMAGES", "MODEL", "IMAGES")  # for what only the reader knows
_OWN_CODE = re.compile(r".*\.py:.*|.*\.pt2|[A-Z_]\w*")  # a function, a program or a module's class


def path_from(page: Path, target: Path) -> str | None:
    """Return the way from a page's folder to a file, unless that gives an absolute path away."""
    folder, target, home = page.resolve().parent, target.resolve(), Path.home()
    shared = next((each for each in (folder, *folder.parents) if target.is_relative_to(each)), None)
    if shared is None or shared in home.parents or home.name in target.relative_to(shared).parts:
        return None
    return Path(os.path.relpath(target, folder)).as_posix()


def link_from(page: Path, target: Path) -> str | None:
    """Return the address of another page, if that is there."""
    path = path_from(page, target) if target.is_file() else None
    return path and quote(path)


@dataclass(frozen=True)
class Commands:
    """Writes the commands for one store."""

    page: Path
    run: StoredRun

    @cached_property
    def _way_to_store(self) -> str | None:
        url = origin_of(self.run.path)
        return path_from(self.page, self.run.path) if url is None else str(url)

    @property
    def store(self) -> str:
        path = self._way_to_store or self.run.path.name
        return f"./{path}" if path.startswith("-") else path

    @property
    def report(self) -> str | None:
        """The address of the store's own report, if it has one."""
        return link_from(self.page, default_report_path(self.run.path))

    def __call__(self, text: str) -> Markup:
        """Return a text as HTML, with each command in backticks made whole."""
        pieces = _COMMAND.split(text)
        return Markup().join(
            self.code(*shlex.split(piece)[1:]) if place % 2 else piece
            for place, piece in enumerate(pieces)
        )

    def code(self, verb: str, *options: str) -> Markup:
        """Return a command as HTML. What the reader must fill in is marked."""
        words = ["eclad", verb, *[self.store] * (verb in _TAKE_A_STORE), *options]
        words += self._needs(verb)
        unknown = {*_BLANKS, *[self.store] * (self._way_to_store is None)}
        shown = (
            Markup("<{0}>{1}</{0}>").format("var" if word in unknown else "span", text)
            for word, text in zip(words, map(shlex.quote, words), strict=True)
        )
        return Markup('<code class="command">{}</code>').format(Markup(" ").join(shown))

    def _needs(self, verb: str) -> list[str]:
        """Return the options without which a command would refuse this run."""
        run, needs = self.run, []
        if verb == "repair":
            is_seen = recorded_in_training(run)
            if not (
                run.is_said_to_be_for_training() or (is_seen is not None and is_seen.mean() > 0.5)
            ):
                needs += ["--train", "TRAINING_IMAGES"]
            needs += ["--out", f"{self.store.removesuffix('.zarr')}-repaired.safetensors"]
        if verb in ("audit", "repair"):
            if _OWN_CODE.fullmatch(run.attributes["model"]["name"]):
                needs += ["--model", "MODEL"]
            if run.image_root is None:
                needs += ["--data", "IMAGES"]
        return needs
