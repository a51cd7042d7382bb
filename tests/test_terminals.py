"""Disks that refuse, terminals that cannot show a name, and Ctrl-C."""

import errno
import io
import os
import signal
import subprocess
import sys
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import matplotlib
import pytest
from matplotlib.figure import Figure

from eclad_rapids._progress import log
from eclad_rapids._terminal import show
from eclad_rapids.cli import main
from eclad_rapids.cli.output import table
from eclad_rapids.report.charts import font_style, legible
from tests.helpers import MODEL_FILE, eclad_cli, write_patches


@pytest.mark.parametrize(
    ("number", "code", "message"),
    [(errno.ENOSPC, 3, "The disk is full"), (errno.EROFS, 2, "Read-only file system")],
)
def test_a_disk_that_refuses_gives_one_message(red_run, patches, tmp_path, number, code, message):
    commands = [
        ("report", red_run.path, "--out", tmp_path / "r.html"),
        ("synth", "AB", "--out", tmp_path / "s", "--per-class", 1, "--size", 48),
        ("train", patches, "--model", MODEL_FILE, "--out", tmp_path / "w.safetensors"),
        ("extract", patches, "--model", MODEL_FILE, "--size", 32, "--out", tmp_path / "r.zarr"),
    ]
    with patch("pathlib.Path.mkdir", side_effect=OSError(number, os.strerror(number), "x")):
        results = [eclad_cli(*command) for command in commands]
    assert [(r.exit_code, message in r.stderr) for r in results] == [(code, True)] * len(commands)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_printing_to_a_full_disk_gives_one_message(flag):
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "eclad_rapids", flag]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode != 0
    assert "Cannot print: No space left" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_url_is_no_place_for_a_folder_of_files(red_run, patches, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        ("explain", red_run.path, patches),
        ("synth", "AB"),
    ):
        result = eclad_cli(*command, "--out", "s3://bucket/x.safetensors")
        assert (result.exit_code, "--out is a URL" in result.stderr) == (2, True)
    assert list(tmp_path.iterdir()) == []


def test_text_is_shown_on_any_terminal():
    stream = io.TextIOWrapper(io.BytesIO(), "latin-1", newline="\n")
    with (
        patch("eclad_rapids.cli.app", lambda **_: show("“é缺”\n\x1b[2J", sys.stdout)),
        redirect_stdout(stream),
    ):
        main()
    assert stream.buffer.getvalue() == b'"\xe9\\u7f3a"\n\\x1b[2J\n'


def test_wide_characters_keep_the_columns_in_line():
    assert table([["缺陷", "a"], ["ok", "b"]]) == "缺陷  a\nok    b"


def test_names_cannot_steer_a_terminal_or_forge_a_line(caplog):
    name, safe = "a\x1b]0;x\x07\nb\u202e", r"a\x1b]0;x\x07\nb\u202e"
    log.warning("%s", name)
    assert (caplog.messages, table([[name]])) == ([safe], safe)


def test_names_in_charts_are_drawn_and_can_be_told_apart():
    names = ["缺陷", "良品", "Öl $x^$", "\U000f0000"]
    texts = [legible(name) for name in names]
    assert (len(set(texts)), texts[2:]) == (4, ["Öl $x^$", r"\U000f0000"])
    with matplotlib.rc_context(font_style(names)), warnings.catch_warnings(action="error"):
        figure = Figure()
        figure.suptitle(" ".join(texts))
        figure.savefig(io.BytesIO(), format="png")


@pytest.mark.slow
def test_ctrl_c_stops_workers_without_a_traceback(tmp_path):
    data, out = write_patches(tmp_path / "data", per_class=300), tmp_path / "run.zarr"
    options = ["--model", MODEL_FILE, "--size", "32", "--device", "cpu", "--workers", "2"]
    process = subprocess.Popen(
        [sys.executable, "-m", "eclad_rapids", "extract", data, "--out", out, *options],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (out / "unfinished/capture/1.npz").exists() and process.poll() is None:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGINT)
    _, printed = process.communicate()
    assert (process.returncode, "Traceback" in printed) == (130, False)
