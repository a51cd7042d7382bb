"""Watching the tasks of a run, and making one of their calls fail."""

import errno
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

from eclad_rapids.cli import app

TASKS = {
    "layout": "eclad_rapids.methods.eclad.stages.write_matrices",
    "capture": "eclad_rapids.methods.eclad.worker.capture",
    "fit": "eclad_rapids.methods.eclad.first_centroids._fit_on_one_device",
    "pass": "eclad_rapids.methods.eclad.worker.lloyd_pass",
    "minibatch": "eclad_rapids.methods.eclad.worker.minibatch_steps",
    "score": "eclad_rapids.methods.eclad.worker.score",
    "reference": "eclad_rapids.methods.evidence.worker.measure_reference",
    "regions": "eclad_rapids.methods.evidence.worker.capture",
    "gather": "eclad_rapids.methods.evidence.clustering.gather",
    "cluster": "eclad_rapids.methods.evidence.clustering.cluster_classes",
    "assign": "eclad_rapids.methods.evidence.worker.assign",
    "patches": "eclad_rapids.methods.ace.worker.cut_discovery_image",
    "tcav": "eclad_rapids.methods.ace.worker.discover",
    "locate": "eclad_rapids.methods.ace.worker.locate",
    "learn": "eclad_rapids.methods.conceptshap.worker.fit",
    "subsets": "eclad_rapids.methods.conceptshap.worker.evaluate_subsets",
    "compare": "eclad_rapids.scores.consistency.compare_block",
    "examples": "eclad_rapids.methods.extract.write_examples",
}


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def watching(task, fatal_call=None, fault=None):
    """Yield the task's calls. The fault comes after the call's writes and before its record."""
    module, _, name = TASKS[task].rpartition(".")
    original, calls = getattr(import_module(module), name), []
    counting = threading.Lock()

    def watched(*args):
        with counting:  # With several lanes, later calls begin before this one ends.
            calls.append(args)
            number = len(calls)
        result = original(*args)
        if number == fatal_call:
            fault()
        return result

    with patch(TASKS[task], watched):
        yield calls


def _run_until_signal(task, call, name, arguments):
    with watching(task, call, lambda: signal.raise_signal(signal.Signals[name])):
        app(arguments)


def exit_code_after_signal(task, call, name, arguments):
    """Run `eclad` in a process of its own, which gets that signal at that call of the task."""
    # A fork server imports the package once, which is most of what such a run takes.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["eclad_rapids.methods.extract", "sklearn.cluster", "timm"])
    process = context.Process(target=_run_until_signal, args=(task, call, name, arguments))
    process.start()
    process.join()
    return process.exitcode
