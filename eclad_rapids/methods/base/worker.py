"""What every method's workers have: the images, the store, the journal and a device."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from eclad_rapids.backend.arrays import Array
from eclad_rapids.errors import InputError
from eclad_rapids.execution.cache import BlockCache
from eclad_rapids.execution.job import Job, Worker
from eclad_rapids.execution.journal import Journal, Record
from eclad_rapids.pipeline.resume import CAPTURE_STAGE, REDRAW_STAGE
from eclad_rapids.runs.stored_run import StoredRun
from eclad_rapids.sources import twins
from eclad_rapids.sources.device_decoding import DeviceDecoder
from eclad_rapids.sources.source import Batch

LOOKS = ("signature", "brightness")


class Write(NamedTuple):
    """The arguments of `Store.write`."""

    name: str
    values: Any
    place: tuple[slice, ...]
    evict: bool = False


class RunWorker(Worker):
    """A worker whose job is about a run, finished or not."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.run = StoredRun(self.store)
        self.plan = self.run.plan


class ExtractionWorker(RunWorker):
    """A worker that reads a block's images and writes its results. Each method adds its engine."""

    def __init__(self, job: Job, device: str) -> None:
        super().__init__(job, device)
        self.journal = Journal.of(self.store)
        on_device = self.plan.settings.jpeg_decoder == "device"
        self.reader = DeviceDecoder(self.images) if on_device else self.images
        # Writers wait for the disk, which must not hold the decoders up.
        self._writers = ThreadPoolExecutor(self.device.n_threads, "eclad-writer")
        self.signatures: dict[int, torch.Tensor] = {}  # by block, of those that a GPU has captured
        self.cache = BlockCache(self.cache_capacity())
        self.batching.free_memory = self.cache.shrink

    def cache_capacity(self) -> int:
        """Return how many bytes the method may keep on the device between its stages."""
        return 0

    def close(self) -> None:
        self.cache.clear()
        self._writers.shutdown()
        super().close()

    def indices(self, block: int) -> range:
        return range(len(self.images))[self.plan.rows(block)]

    def decode(self, block: int) -> Batch:
        return self.reader.read_many(self.indices(block), self.device)

    def first_decode(self, block: int) -> Batch:
        """Decode a block for the capture stage, and add its images' stamps.

        The stamps let a resumed run see that an image is unchanged without hashing it.
        """
        stamps = list(self.device.threads.map(self.images.stamp, self.indices(block)))
        return self.decode(block)._replace(stamps=np.array(stamps, np.uint64))

    def pixels(self, block: int) -> torch.Tensor:
        """Read a block's images again, after the capture stage."""
        return self.read_again(self.indices(block))

    def read_again(self, indices: Sequence[int]) -> torch.Tensor:
        """Read any of the images after the capture stage, and refuse those that have changed."""
        pixels, digests, *_ = self.reader.read_many(indices, self.device)
        self.images.require_unchanged(indices, digests, self._digests)
        return pixels

    @cached_property
    def _digests(self) -> np.ndarray:
        return self.store.read("image_digest")

    def write(self, writes: Sequence[Write]) -> None:
        """Write to the store in parallel, and wait until every write has ended."""
        pending = [
            self._writers.submit(self.store.write, name, values, *place, evict=evict)
            for name, values, place, evict in writes
        ]
        wait(pending)  # After an error, too, nothing may still be writing.
        for future in pending:
            future.result()

    def block_writes(self, block: int, arrays: Mapping[str, np.ndarray]) -> list[Write]:
        """List the writes that put each named array into a block's rows."""
        return [Write(name, values, (self.plan.rows(block),)) for name, values in arrays.items()]

    def looks(self, block: int, pixels: torch.Tensor) -> dict[str, Array]:
        """Measure the `LOOKS` of a block's images on the device, for the checks of the data.

        If experiments follow, some of the images stay there for them.
        """
        with self.device.computing():
            found = twins.looks_of(pixels := self.device.send(pixels), self.plan.preprocessing)
            if self.job.kept is not None:
                place = self.plan.rows(block).start, self.plan.n_images, self.plan.settings.seed
                self.job.kept.keep_early_ones(pixels, *place, self.device)
            if self.device.kind == "cuda":
                self.signatures[block] = found["signature"]
            return {name: self.device.from_torch(tensor) for name, tensor in found.items()}

    def finish_capture(
        self,
        block: int,
        batch: Batch,
        predicted: np.ndarray,
        writes: Sequence[Write] = (),
        fetched: Mapping[Any, np.ndarray] | None = None,
    ) -> Record:
        """Write what every store holds about a block's images, along with `writes`.

        A method that has `fetched` their `looks` along with its own results spares a wait.
        """
        fetched = fetched or self.device.fetch(self.looks(block, batch.pixels))
        facts = self.run.answers.arrays(predicted) | {
            "image_digest": batch.digests,
            "image_size": batch.sizes,
            "image_window": batch.windows,
        }
        self.write([*writes, *self.block_writes(block, facts)])
        # An image is blank if it has a single colour. `all` stops at the first that has more.
        blank = all(image.equal(image[0, 0].expand_as(image)) for image in batch.pixels)
        looks = {name: fetched[name] for name in LOOKS}
        return {"blank": blank, "stamps": batch.stamps, "digests": batch.digests, **looks}

    def capture_record(self, block: int) -> Record:
        record = self.journal.load(f"{CAPTURE_STAGE}/{block}")
        if block < self.store.attributes.get("kept_blocks", 0):
            return {**record, **self.journal.load(f"{REDRAW_STAGE}/{block}")}
        return record

    def capture_records(self) -> list[Record]:
        """Load every block's record of the capture stage. Raise if all the images are blank."""
        self.require_some_content()
        records = map(self.capture_record, range(self.plan.n_blocks))
        return [{name: each[name] for name in each if name not in LOOKS} for each in records]

    def require_some_content(self) -> None:
        if all(self.capture_record(block)["blank"] for block in range(self.plan.n_blocks)):
            raise InputError(
                "Every image is blank, of a single colour, so there are no concepts to find. "
                "Check the files, and --intensity-range if it is set."
            )

    def write_masks(self, block: int, masks: np.ndarray) -> Record:
        """Write a block's boolean (image, concept, y, x) masks and their areas."""
        counts = np.count_nonzero(masks, axis=(2, 3))
        self.write(self.block_writes(block, {"masks": masks.view(np.uint8), "pixel_count": counts}))
        return {}


def find_twins(worker: ExtractionWorker) -> tuple[np.ndarray, bool, np.ndarray]:
    """Return the `twin_groups` of all captured images, and their brightness."""
    device, signatures, brightness = worker.device, [], []
    for block in range(worker.plan.n_blocks):
        record = worker.capture_record(block)
        brightness.append(record["brightness"])
        with device.computing():
            kept = worker.signatures.pop(block, None)
            signatures.append(
                device.send(torch.tensor(record["signature"])) if kept is None else kept
            )
    with device.computing():
        together = torch.cat(signatures)
    signatures.clear()
    groups, are_too_alike = twins.twin_groups(worker.store.read("image_digest"), together, device)
    return groups, are_too_alike, np.concatenate(brightness)
