"""Results that no longer belong to their inputs, or to the store that was opened."""

import shutil

import numpy as np
import pytest
from PIL import Image

import eclad_rapids as eclad
from eclad_rapids import InputError, StoreError
from tests.faults import watching
from tests.helpers import tiny_net


def test_an_open_run_never_reads_from_its_replacement(extract):
    run = extract()
    labels, lazy = run.read("labels"), run.labels()
    extract(out=run.path, overwrite=True)
    np.testing.assert_array_equal(run.read("labels"), labels)  # The same results are no mixture.
    extract(out=run.path, seed=3, overwrite=True)
    for read in (lambda: run.images, lazy.compute, run.lads, lambda: eclad.write_report(run)):
        with pytest.raises(StoreError, match="replaced or removed since it was opened"):
            read()
    shutil.rmtree(run.path)
    with pytest.raises(StoreError, match="replaced or removed"):
        run.read("labels")


def repaint(root):
    for path in (root / "red").iterdir():
        Image.new("RGB", (32, 32), "green").save(path)


def test_images_that_change_during_a_run_never_become_examples(extract, own_patches):
    with (
        watching("fit", 1, lambda: repaint(own_patches)),
        pytest.raises(InputError, match="changed during the run"),
    ):
        extract(data=own_patches)


def test_a_score_notices_another_class_map_and_changing_images(own_patches, tmp_path):
    options = {"size": 32, "steps": 2, "label": "red", "batch_size": 2, "device": "cpu"}

    def score(name, output):
        out = tmp_path / name
        return eclad.consistency(
            tiny_net(), own_patches, out=out, class_map={"red": output}, **options
        )

    assert (score("a", 1).read("output") == 1).all()
    with pytest.raises(InputError, match="--label meant output 1, now 0"):
        score("a", 0)
    with (
        watching("compare", 1, lambda: repaint(own_patches)),
        pytest.raises(InputError, match=r"red/002\.png.*changed during the run"),
    ):
        score("b", 1)
