"""The smallest method there can be. A concept is where one channel exceeds `--cutoff`.

It explains nothing. `test_extending.py` copies it into the package, to show what a method needs.
"""

import numpy as np
from torch.nn.functional import interpolate

from eclad_rapids.execution.batching import retry_on_out_of_memory
from eclad_rapids.methods.base.engine import BaseEngine, located_by_masks
from eclad_rapids.methods.base.method import Method
from eclad_rapids.methods.base.worker import ExtractionWorker
from eclad_rapids.models.layer_choice import choose_one_layer


class Engine(BaseEngine):
    @retry_on_out_of_memory
    def locate(self, pixels):
        settings, forward = self.plan.settings, self.network.forward(pixels, differentiate=False)
        channels = forward.activations[0][..., : settings.n_concepts].permute(0, 3, 1, 2)
        masks = interpolate(channels, self.plan.preprocessing.size) > settings.cutoff
        predicted = self.checked_predictions(forward)
        return located_by_masks([predicted], np.ascontiguousarray(masks.cpu()))


class ChannelWorker(ExtractionWorker):
    def __init__(self, job, device):
        super().__init__(job, device)
        self.engine = Engine(self.load_model(), self.plan, self.batching)


def _prepare(inputs, _settings, names):
    return (choose_one_layer(inputs.module, inputs.trace.layers, names),), "backward"


def _capture(worker, block):
    batch = worker.first_decode(block)
    return worker.finish_capture(block, batch, worker.engine.predict(batch.pixels))


def _locate(worker, block):
    return worker.write_masks(block, worker.engine.locate(worker.pixels(block)).regions)


def _find_concepts(run):
    run.capture(_capture)
    run.locate(run.plan.settings.n_concepts, _locate)
    run.put_importance(run.store.read("pixel_count").std(axis=0))
    return {}


def _locator(run, module, batching):
    engine = Engine(module, run.plan, batching)
    return lambda pixels, _novel_beyond: engine.locate(pixels)


METHOD = Method(_prepare, ChannelWorker, _find_concepts, _locator)
