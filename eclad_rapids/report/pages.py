"""Rendering a template into one offline HTML file."""

import base64
import hashlib
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context

from eclad_rapids._files import replacing
from eclad_rapids._formatting import (
    between,
    capitalised,
    figure,
    percent,
    without_folders,
    without_home,
)
from eclad_rapids._version import __version__
from eclad_rapids.errors import InputError

_SIGNATURE = b'<meta name="generator" content="eclad-rapids'
_SCRIPTS = (
    "page",
    "entries",
    "draft",
    "pictures",
    "viewer",
    "controls",
    "concepts",
    "cases",
    "review_file",
    "review",
    "main",
)


@pass_context
def _with_class_titles(context: Context, value: Any) -> Any:
    """Let a page's `titles` rename the classes in whatever text it prints."""
    return context.get("titles", str)(value) if type(value) is str else value


# There is only one, so that each template is compiled once.
_JINJA = Environment(
    loader=PackageLoader("eclad_rapids.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=_with_class_titles,
    extensions=["jinja2.ext.do"],
)
_JINJA.filters.update(
    {each.__name__: each for each in (between, capitalised, figure, percent, without_folders)}
)
_JINJA.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def as_text(facts: Mapping[str, Any]) -> dict[str, str]:
    """Format names and values for a table of settings, leaving out the values that are None."""
    texts = {}
    for name, value in facts.items():
        title = name.replace("_", " ")
        if isinstance(value, list | tuple):
            texts[title] = ", ".join(map(str, value))
        elif value is not None:
            texts[title] = str(value)
    return texts


def default_report_path(store: Path) -> Path:
    return store.parent / f"{store.name.removesuffix('.zarr')}.html"


def check_page_path(path: Path, *, overwrite: bool = False) -> None:
    """Refuse a path that holds anything but an earlier report. `overwrite` allows any file."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the report a file name that ends in .html.")
    if path.exists() and not overwrite:
        with path.open("rb") as file:
            if _SIGNATURE not in file.read(1024):
                raise InputError(
                    f"{path} exists and is not a report, so it will not be replaced. "
                    "Move it, or choose another --out."
                )


def script_values() -> dict[str, str]:
    """Return the report's scripts as one, and the hash by which the page allows no other."""
    folder = resources.files("eclad_rapids.report") / "scripts"
    script = "\n".join((folder / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return {"script": script, "script_hash": digest}


def render(template: str, **values: Any) -> str:
    return _JINJA.get_template(template).render(version=__version__, **values)


def write_page(path: Path, page: str, image_root: Path | None = None) -> None:
    with replacing(path) as partial:
        partial.write_text(without_home(page, image_root), encoding="utf-8")
