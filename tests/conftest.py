import gc
import os
import shutil
from collections import Counter
from contextlib import closing
from importlib.util import find_spec
from unittest.mock import patch

import pytest
import torch
from hypothesis import HealthCheck, settings

import eclad_rapids as eclad
from eclad_rapids.backend.device import open_device
from eclad_rapids.backend.precision import float32_precision
from tests.helpers import SIZE, red_detector, tiny_net, write_patches
from tests.scenes import OPTIONS, Reader, write_scenes
from tests.simulated_gpu import REAL_AND_SIMULATED, simulate

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.page_checks")

os.environ["ECLAD_REFERENCES"] = "none"  # Only the tests that are about them wait for them.
os.environ.update(AWS_EC2_METADATA_DISABLED="true", YOLO_OFFLINE="1")  # No test looks outside.


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        action="append",
        default=[],
        choices=["gpu", "two-gpus", "rapids", "browser", "dcmtk"],
        help="fail, instead of skipping, when what these tests need is missing",
    )


def pytest_configure(config):
    if config.getoption("numprocesses", None):
        # The processes that are about to start share the cores, so idle threads must not spin.
        os.environ.update(OMP_WAIT_POLICY="passive", OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if (quick := item.get_closest_marker("slow_after")) and not item.get_closest_marker("gpu"):
            cases[item.function] += 1
            if cases[item.function] > quick.args[0]:
                item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all that PyTorch has imported.


def skip_or_fail(config, need, reason):
    (pytest.fail if need in config.getoption("require") else pytest.skip)(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not (torch.cuda.is_available() and find_spec("cupy")):
        skip_or_fail(item.config, "gpu", "needs a GPU and CuPy")
    if item.get_closest_marker("two_gpus") and torch.cuda.device_count() < 2:
        skip_or_fail(item.config, "two-gpus", "needs two GPUs")
    if item.get_closest_marker("rapids") and not all(
        map(find_spec, ("cuml", "cucim", "dask_cuda"))
    ):
        skip_or_fail(item.config, "rapids", "needs the cu13 or cu12 extra")


@pytest.fixture(autouse=True, scope="session")
def without_tf32():
    """For the commands that have no `precision`, whose results are compared with the CPU's."""
    with float32_precision("fp32"):
        yield


@pytest.fixture(autouse=True, scope="session")
def without_waiting_for_the_disk():
    with patch("os.fsync", lambda _descriptor: None):
        yield


@pytest.fixture(autouse=True)
def simulated_gpu(request, monkeypatch):
    if request.node.get_closest_marker("simulated_gpu"):
        simulate(monkeypatch)


@pytest.fixture(
    scope="module", params=["cpu", "strict", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request):
    """Each kind of device that the array code must run on."""
    if request.param == "strict":
        from tests.strict import StrictDevice

        opened = StrictDevice()
    else:
        opened = open_device(request.param)
    with closing(opened), opened.computing():
        yield opened


@pytest.fixture(params=["cpu", "strict", *REAL_AND_SIMULATED])
def device_name(request, monkeypatch):
    """A value for `device=`. For the stand-in, "cpu" is made to mean it."""
    if request.param != "strict":
        return request.param
    from tests.strict import StrictDevice

    monkeypatch.setattr("eclad_rapids.backend.device.Device", StrictDevice)
    return "cpu"


@pytest.fixture(scope="session")
def patches(tmp_path_factory):
    """Six images each of "plain" and "red". Tests must not change them."""
    return write_patches(tmp_path_factory.mktemp("data") / "patches")


@pytest.fixture
def own_patches(tmp_path):
    return write_patches(tmp_path / "patches")


@pytest.fixture
def extract(tmp_path, patches):
    """`eclad.extract` with small defaults, into a new store each time."""
    stores = (tmp_path / f"run-{number}.zarr" for number in range(1000))

    def run(model=None, data=patches, **options):
        defaults = {"out": next(stores), "size": SIZE, "n_concepts": 4, "device": "cpu"}
        defaults["precision"] = "fp32"  # A GPU's results are compared with the CPU's.
        defaults["test_concepts"] = False
        if "scheduler" not in options:
            defaults["workers"] = 0
        return eclad.extract(tiny_net() if model is None else model, data, **defaults | options)

    return run


@pytest.fixture(scope="session")
def red_run(tmp_path_factory, patches):
    """A run whose answer is known. Tests must not change it."""
    out = tmp_path_factory.mktemp("runs") / "red.zarr"
    options = {"size": SIZE, "n_concepts": 3, "layers": ["1", "2"], "device": "cpu"}
    options["test_concepts"] = False
    return eclad.extract(red_detector(), patches, out=out, **options)


@pytest.fixture(scope="session")
def checked_scenes(tmp_path_factory):
    """Stores of two checked models: one goes by a flaw, and one by a sticker. Copy them to use."""
    root = tmp_path_factory.mktemp("checked")
    data = write_scenes(root, "sticker")
    for name, what in (("flaw", "red"), ("sticker", "blue")):
        eclad.check(Reader(what), data, out=root / f"{name}.zarr", **OPTIONS)
    return root


@pytest.fixture(scope="session")
def tiny_references(tmp_path_factory):
    """A folder for `--references`, with random weights and a cache of words of its own."""
    from tests.picture_book import write_tiny_references

    folder = write_tiny_references(tmp_path_factory.mktemp("references"))
    with (
        patch("huggingface_hub.constants.HF_ASSETS_CACHE", str(folder / "words")),
        patch.dict(os.environ, HF_ASSETS_CACHE=str(folder / "words")),
    ):
        yield folder


@pytest.fixture(scope="module")
def by_colour(tiny_references):
    """The options of a check in which `ColourReferences` stand in for the networks."""
    from tests import picture_book

    with (
        patch("eclad_rapids.experiments.worker.References", picture_book.ColourReferences),
        patch("eclad_rapids.references.text_search.References", picture_book.ColourReferences),
        patch("eclad_rapids.repairs.outlining.References", picture_book.ColourReferences),
    ):
        yield picture_book.OPTIONS | {"references": tiny_references}


@pytest.fixture
def copy_of(tmp_path):
    """Copy a store, so that a test can change it."""
    return lambda store: eclad.open_run(shutil.copytree(store, tmp_path / store.name))


@pytest.fixture(scope="module")
def browser(request, tmp_path_factory):
    """Chromium, or "firefox" if a test gives that as this fixture's parameter."""
    is_firefox = getattr(request, "param", None) == "firefox"
    names = ("firefox-esr", "firefox") if is_firefox else ("chromium", "google-chrome")
    if (program := next(filter(None, map(shutil.which, names)), None)) is None:
        skip_or_fail(request.config, "browser", f"needs {names[0]} on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        if not is_firefox:
            yield playwright.chromium.launch(executable_path=program)
            return
        # Playwright drives a stock Firefox by WebDriver BiDi, which tells it of no download.
        downloads = tmp_path_factory.mktemp("downloads")
        prefs = {"browser.download.folderList": 2, "browser.download.dir": str(downloads)}
        options = {"downloads_path": downloads, "firefox_user_prefs": prefs}
        firefox = playwright.firefox.launch(
            executable_path=program, channel="moz-firefox", **options
        )
        firefox.downloads = downloads
        yield firefox


@pytest.fixture
def open_page(browser):
    """Load an HTML file, and check that it is offline, quiet and has no broken picture."""
    script_errors = []

    def load(path, beside=None):
        """Open it in a new browser profile, or in another tab of the one that a page is in."""
        page, events = (beside.context if beside else browser.new_context()).new_page(), []
        page.set_default_timeout(20_000)
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", lambda error: script_errors.append(error))
        page.on("console", lambda message: events.append(message.text))
        page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.accept()))
        page.goto(path.as_uri())
        assert [each for each in events if not each.startswith(("data:", path.as_uri()))] == []
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        return page

    yield load
    for context in browser.contexts:
        context.close()
    assert script_errors == []
