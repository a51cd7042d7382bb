"""`check` with several classes: each is tested and judged, and each alarm is its own."""

import re
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import zarr
from PIL import Image
from torch import nn

import eclad_rapids as eclad
from benchmarks.many_classes import ManyClasses
from benchmarks.near_limits import CASES
from eclad_rapids import InputError
from eclad_rapids.experiments.draw import Draw
from eclad_rapids.experiments.limits import Limits
from eclad_rapids.models.loading import ModelSource
from eclad_rapids.repairs.causes import choose_causes
from eclad_rapids.runs.outcomes import EXPERIMENTS, MEASURES
from eclad_rapids.runs.things import cause_id
from eclad_rapids.sources.files import ImageFiles
from tests.helpers import eclad_cli, eclad_json, tiny_net
from tests.page_checks import assert_sound
from tests.releases import FIXTURES
from tests.scenes import OPTIONS, Reader, write_scenes

CASTS = {"dent, deep": (0, 0, 60), "rust": (60, 0, 0), "sound": (0, 0, 0)}
SMALL = OPTIONS | {"size": 32}


class Casts(nn.Module):
    """Knows a dent by a blue cast, and rust by a red one."""

    def __init__(self):
        super().__init__()
        self.seen, self.fine, self.coarse = nn.Identity(), nn.AvgPool2d(2), nn.AvgPool2d(4)
        self.gain = nn.Parameter(torch.tensor(12.0))

    def forward(self, x):
        casts = torch.stack([x[:, 2] - x[:, 1], x[:, 0] - x[:, 1]], dim=1)
        scores = self.gain * self.coarse(self.fine(self.seen(casts))).mean((2, 3)) - 5
        return nn.functional.pad(scores, (0, 1))


def write_casts(root, counts=(10, 10, 10)):
    rng = np.random.default_rng(0)
    for (name, cast), count in zip(CASTS.items(), counts, strict=True):
        (root / name).mkdir(parents=True)
        for index in range(count):
            pixels = rng.integers(100, 140, (32, 32, 1)) + cast
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def cast_store(tmp_path_factory):
    root = tmp_path_factory.mktemp("casts")
    return eclad.check(Casts(), write_casts(root / "data"), out=root / "run.zarr", **SMALL).run.path


def outcomes(audit):
    return {each["name"]: each["outcome"] for each in audit.classes}


def test_an_expected_finding_clears_only_its_own_class(cast_store, copy_of):
    audit = eclad.read_audit(copy_of(cast_store))
    dent = "colour:dent%2C%20deep"
    assert cause_id("colour", "dent, deep") == dent
    by_id = {cause["id"]: cause for cause in audit.causes}
    assert (by_id[dent]["classes"], by_id["colour:rust"]["classes"]) == (["dent, deep"], ["rust"])
    assert (by_id[dent]["flips"], by_id[dent]["sham_flips"], by_id[dent]["checks"]) == (
        1,
        0,
        ["colour"],
    )
    others = [name for name in by_id if name != dent]
    eclad_json("review", audit.run.path, "--expected", ",".join(others), "--reviewer", "QA")
    audit = eclad.read_audit(audit.run.path)
    assert outcomes(audit)["dent, deep"] == "shortcut" != outcomes(audit)["rust"]
    assert audit.outcome == "shortcut" and "dent, deep" in audit.verdict
    eclad.review(audit.run, expected="colour")
    assert audit.outcome == "none-found"
    with pytest.raises(InputError, match="Did you mean colour:rust"):
        eclad.review(audit.run, expected="colour:rusty")


def test_an_expected_cause_carries_over_only_for_its_class(cast_store, copy_of, tmp_path):
    earlier = eclad.review(copy_of(cast_store), expected="colour:rust")
    later = shutil.copytree(cast_store, tmp_path / "later.zarr")
    result = eclad.compare(earlier, later, carry_review=True, out=tmp_path / "compared")
    assert result.carried == ["colour:rust"]
    assert outcomes(eclad.read_audit(later))["dent, deep"] == "shortcut"


def test_a_repair_takes_a_causes_id(cast_store):
    run = eclad.open_run(cast_store)._stored
    (cause,) = choose_causes(run, "colour:rust", flagged=False)
    assert (cause.subject, cause.cued_class, cause.aspects) == ("colour", 1, ("colour",))
    flagged = choose_causes(run, None, flagged=True)
    assert {0, 1} <= {each.cued_class for each in flagged if each.subject == "colour"}


@pytest.mark.slow
def test_the_document_python_the_terminal_and_the_page_give_every_class(
    cast_store, copy_of, open_page
):
    store = copy_of(cast_store).path
    command = ("audit", store, "--model", f"{__file__}:Casts", "--seeds", 0, "--device", "cpu")
    shown, document = eclad_cli(*command).stdout, eclad_json(*command)
    audit = eclad.read_audit(store)
    for key in ("schema", "created", "model", "data", "causes", "classes"):
        assert document[key] == getattr(audit, key) and document[key], key
    assert [each["name"] for each in audit.classes] == list(CASTS)
    assert re.search(r"^rust +shortcut +100% +100% +1.00 +colour:rust", shown, re.MULTILINE)
    page = open_page(store.with_suffix(".html"))
    assert page.locator("#classes tbody tr").count() == 3
    assert_sound(page)
    page.locator('[data-cause="colour:rust"]').get_by_label("Expected", exact=True).click()
    assert "The finding “colour:rust”" in page.inner_text("#decisions")


def test_a_class_with_too_few_images_is_untested_and_no_pass(tmp_path):
    audit = eclad.check(
        Casts(), write_casts(tmp_path / "data", (10, 3, 10)), out=tmp_path / "r.zarr", **SMALL
    )
    assert outcomes(audit)["rust"] == "untested" and outcomes(audit)["dent, deep"] == "shortcut"


@pytest.mark.slow
def test_every_class_is_tested_however_many_there_are(tmp_path):
    load = ManyClasses(classes=24, per_class=8, cued=17)
    audit = load.check(tmp_path / "run.zarr")
    tested = audit.trials.groupby("edit")["target"].nunique()
    assert (tested.drop("concept").filter(regex="^[a-z]+$") == 24).all()
    found = outcomes(audit)
    assert found.pop("17") == "shortcut" and set(found.values()) <= {"none-found", "inconclusive"}
    assert audit.causes[0]["id"] == "colour:17"
    assert len(audit.checks) < 40


@pytest.mark.slow
def test_a_clear_test_stops_early_and_one_near_a_limit_goes_on(tmp_path):
    audit = CASES["effect"].check(tmp_path / "run.zarr", seed=0)
    pairs = audit.trials.groupby("edit").size()
    assert (pairs["lighting"], pairs["colour"]) == (16, 240)
    colour = audit.trials[audit.trials["edit"] == "colour"]
    assert not colour.duplicated(["image", "donor"]).any()
    assert set(colour["image"].value_counts()) == {4}
    eclad.review(audit.run, expected=["padding", "zoom"], reviewer="QA")  # Its answers are close.
    first = audit.checks[0]
    assert (audit.outcome, first["kind"], first["outcome"]) == ("doubt", "colour", "inconclusive")
    assert set(outcomes(audit).values()) == {"inconclusive"}
    eclad.review(audit.run, expected="colour", reviewer="QA")
    assert audit.outcome == "none-found" and "what QA marked as expected" in audit.verdict


def test_the_stored_trials_are_the_models_answers(tmp_path):
    data = write_scenes(tmp_path, "surround", per_class=6)
    audit = eclad.check(Reader("surround"), data, out=tmp_path / "run.zarr", **OPTIONS)
    trials = audit.trials[audit.trials["edit"] == "lighting"]
    pixels = np.stack([Image.open(data / name) for name in audit.run.images["name"]])
    basis = np.polynomial.polynomial.polyvander(np.linspace(-1, 1, 48), 2)
    smooth = basis @ np.linalg.pinv(basis)
    steps = {
        "take_out": ("image", "donor"),
        "take_out_sham": ("image", "image_sham"),
        "donor": ("donor", "donor"),
        "paste": ("donor", "image"),
        "paste_sham": ("donor", "donor_sham"),
    }
    for variant, roles in steps.items():
        own, other = (pixels[trials[role]].astype(float) for role in roles)
        edited = own + (smooth @ (other - own).mean(axis=3) @ smooth)[..., None]
        inputs = torch.tensor(edited.clip(0, 255) / 255 - 0.5).float().permute(0, 3, 1, 2) / 0.25
        logits = Reader("surround")(inputs).detach()
        np.testing.assert_allclose(
            trials[f"{variant}_odds"], logits[:, 0] - logits[:, 1], atol=1e-3
        )


@pytest.mark.slow
def test_a_check_loads_its_model_once_and_decodes_no_further_image_twice(tmp_path, monkeypatch):
    loads, load, reads, read = [], ModelSource.load, [], ImageFiles.read
    monkeypatch.setattr(ModelSource, "load", lambda source: loads.append(1) or load(source))
    monkeypatch.setattr(ImageFiles, "read", lambda files, i: reads.append(i) or read(files, i))
    counts = []
    for per_class in (40, 140):
        data = write_scenes(tmp_path / str(per_class), "tag", per_class=per_class)
        eclad.check(Reader("blue"), data, out=tmp_path / f"{per_class}.zarr", **OPTIONS)
        counts.append(len(reads) - sum(counts))
    assert len(loads) == 2 and 200 <= counts[1] - counts[0] <= 1.15 * 200


def test_a_dataset_without_a_list_of_labels_is_read_once(tmp_path):
    files = sorted(write_scenes(tmp_path, "tag", per_class=30).rglob("*.png"))
    reads = Counter()

    class Items:
        def __len__(self):
            return len(files)

        def __getitem__(self, index):
            reads[index] += 1
            return Image.open(files[index]), int(files[index].parent.name == "sound")

    assert (
        eclad.check(Reader("blue"), Items(), out=tmp_path / "r.zarr", **OPTIONS).outcome
        == "shortcut"
    )
    assert [reads[index] for index in range(1, 60)] == [1] * 59


def test_an_audit_can_be_added_to_a_store_with_consolidated_metadata(extract):
    run = extract()
    with pytest.warns(UserWarning, match="Consolidated"):
        zarr.consolidate_metadata(str(run.path))
    assert len(eclad.audit(run.path, model=tiny_net(), seeds=0).concepts) == 4


@pytest.mark.slow
def test_a_new_shortcut_in_any_class_is_worse_than_an_audit_without_trials(tmp_path):
    shutil.unpack_archive(FIXTURES / "audits-of-release-2.tar.xz", tmp_path, filter="data")
    old = zarr.open_group(tmp_path / "casts.zarr", mode="r+").attrs
    harmless = {f"{d}_{name}": 0 for d in EXPERIMENTS for name in MEASURES} | {"effect": 0}
    rows = [row | harmless for row in old["audit"]["aspects"]]
    old.update(audit=old["audit"] | {"aspects": rows}, review=[])
    data = write_casts(tmp_path / "data", (6, 6, 6))
    new = eclad.check(Casts(), data, out=tmp_path / "new.zarr", **SMALL)
    changes = eclad.compare(tmp_path / "casts.zarr", new.run, out=tmp_path / "compared").findings
    colour = changes[changes["kind"] == "colour"]
    assert len(colour) >= 2 and set(colour["change"]) == {"worse"}


def test_a_pattern_is_never_tried_on_the_images_that_it_came_from(cast_store):
    audit = eclad.read_audit(cast_store)
    everything = np.arange(30)
    draw = Draw(audit._run, everything, everything, Limits(), only=False)
    pairs = audit.trials[audit.trials["edit"] == "pattern"]
    assert pairs.groupby("target")["image"].nunique().tolist() == [10] * 3
    for pair in pairs.itertuples():
        source = np.concatenate(draw.pattern_images(pair.target, pair.turn))
        assert len(source) == 10 and not np.isin([pair.image, pair.donor], source).any()
