"""`python -m tests.faults TASK CALL FAULT ARGUMENTS...` runs `eclad`, with a fault at one call."""

import errno
import os
import signal
import sys
from contextlib import contextmanager
from importlib import import_module
from unittest.mock import patch

from eclad_rapids.cli import app

TASKS = {
    "layout": "eclad_rapids.methods.eclad.stages.write_matrices",
    "capture": "eclad_rapids.methods.eclad.worker.capture",
    "fit": "eclad_rapids.methods.eclad.fitting._fit_on_one_device",
    "pass": "eclad_rapids.methods.eclad.worker.lloyd_pass",
    "minibatch": "eclad_rapids.methods.eclad.worker.minibatch_steps",
    "score": "eclad_rapids.methods.eclad.worker.score",
    "patches": "eclad_rapids.methods.ace.worker.cut_discovery_image",
    "tcav": "eclad_rapids.methods.ace.worker.discover",
    "locate": "eclad_rapids.methods.ace.worker.locate",
    "learn": "eclad_rapids.methods.conceptshap.worker.fit",
    "subsets": "eclad_rapids.methods.conceptshap.worker.evaluate_subsets",
    "compare": "eclad_rapids.metrics.consistency.compare_block",
    "examples": "eclad_rapids.methods.extraction.write_examples",
}


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextmanager
def watching(task, fatal_call=None, fault=None):
    """Yield the task's calls. The fault comes after the call's writes and before its record."""
    module, _, name = TASKS[task].rpartition(".")
    original, calls = getattr(import_module(module), name), []

    def watched(*args):
        calls.append(args)
        result = original(*args)
        if len(calls) == fatal_call:
            fault()
        return result

    with patch(TASKS[task], watched):
        yield calls


if __name__ == "__main__":
    task, call, name, *arguments = sys.argv[1:]
    with watching(task, int(call), lambda: signal.raise_signal(signal.Signals[name])):
        app(arguments)
