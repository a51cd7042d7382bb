"""How results show themselves in a notebook, and their plots."""

import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

import eclad_rapids as eclad
from tests import releases
from tests.helpers import red_detector

NAME = "<b>$a_$"  # markup in HTML, and a broken formula in Matplotlib


def texts(figure):
    figure.draw_without_rendering()
    return " ".join(text.get_text() for text in figure.findobj(Text))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(releases.FIXTURES / "release-1.tar.xz", folder, filter="data")
    run = eclad.open_run(folder / "eclad.zarr")
    eclad.review(run, name={run.concepts.index[0]: NAME})
    return folder


@pytest.mark.slow
def test_every_result_shows_itself_with_names_as_text(released, checked_scenes, copy_of):
    run = eclad.open_run(released / "eclad.zarr")
    checked = eclad.review(copy_of(checked_scenes / "sticker.zarr"), name={0: NAME})
    (explanation,) = run.explain(red_detector(), released / "images/red/000.png", device="cpu")
    for result in (run, eclad.read_audit(checked), explanation, eclad.read_validation(run)):
        html, figure = result._repr_html_(), result.plot()
        assert "&lt;b&gt;$a_$" in html and "<b>" not in html and "data:image/png" in html
        assert isinstance(figure, Figure) and NAME in texts(figure)
        assert figure._repr_png_().startswith(b"\x89PNG")
    assert "An earlier release" in eclad.read_audit(run)._repr_html_()


def test_the_scores_plots_hold_their_figures(released):
    consistency = eclad.Consistency(released / "consistency.zarr")
    np.testing.assert_allclose(consistency.plot().axes[0].images[0].get_array(), consistency.matrix)
    assert f"{consistency.score:.2f}" in consistency._repr_html_()
    fairness = eclad.Fairness(released / "fairness.zarr")
    np.testing.assert_allclose(fairness.plot().axes[0].lines[-1].get_xdata(), fairness.pairs.score)
    assert fairness.pairs.at[0, "verdict"] in fairness._repr_html_()


def test_an_audits_plot_holds_its_effects(checked_scenes):
    audit = eclad.read_audit(checked_scenes / "sticker.zarr")
    figure, experiments = audit.plot(), audit.experiments
    _, pasted, taken_out = figure.axes[0].lines
    assert pasted.get_xdata()[0] == experiments["paste_effect"].iloc[0]
    assert taken_out.get_xdata()[0] == experiments["take_out_effect"].iloc[0]
    assert "The frame" in texts(figure)


def test_an_explanations_outline_lies_on_its_concept(red_run, tmp_path):
    pixels = np.full((64, 128, 3), 125, np.uint8)
    pixels[16:32, 80:112] = (230, 20, 20)
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    (explanation,) = red_run.explain(red_detector(), tmp_path / "wide.png", device="cpu")
    plain, outlined = explanation.plot(top=1).axes
    np.testing.assert_array_equal(plain.images[0].get_array(), pixels)
    box = outlined.collections[0].get_paths()[0].get_extents()
    np.testing.assert_allclose(box.extents, (80, 16, 112, 32), atol=4)
    # An array's picture is kept in the explanation, since it cannot be read again.
    (explanation,) = red_run.explain(red_detector(), pixels, device="cpu")
    assert explanation.plot().axes[0].images[0].get_array().shape == (16, 32, 3)
