"""The schemas of `--json`. `eclad_cli` holds every document in any test to them."""

import json

import pytest
from jsonschema import Draft202012Validator

from tests import releases
from tests.helpers import SCHEMAS, eclad_json, json_schema


def test_every_command_has_a_sound_schema():
    files = {path.stem: json.loads(path.read_text()) for path in SCHEMAS.glob("*.json")}
    assert set(files) == {*releases.interface()["commands"], "error", "common"}
    for schema in files.values():
        Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(
    "change",
    [
        lambda document: document.pop("store"),  # It is in a part that several schemas share.
        lambda document: document["concepts"][0].update(outcome="fine"),
        lambda document: document.update(n_images="12"),
    ],
)
def test_a_changed_document_does_not_fit(red_run, change):
    document = eclad_json("info", red_run.path)
    change(document)
    assert not json_schema("info").is_valid(document)
