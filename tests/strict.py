"""A stand-in for a GPU: its arrays refuse implicit copies to the host and mixing with NumPy's."""

import array_api_strict as strict
import numpy as np
import torch
from scipy.ndimage import distance_transform_edt, label

from eclad_rapids.backend.device import Device
from eclad_rapids.backend.mosaic import distances_by_mosaic, parts_by_strip

ELSEWHERE = strict.Device("device1")


def _on_host(array):
    assert array.device == ELSEWHERE
    return np.from_dlpack(array.to_device(strict.Device("CPU_DEVICE"))).copy()


class StrictDevice(Device):
    kind = "strict"

    def from_torch(self, tensor):
        return self.from_host(tensor.detach().numpy())

    def to_torch(self, array):
        return torch.from_numpy(_on_host(array))

    def from_host(self, values):
        return strict.asarray(values, device=ELSEWHERE)

    def distances_to(self, masks):
        """The GPU's way, around a transform that like cuCIM's gives float32."""

        def transform(image):
            return self.from_host(distance_transform_edt(self.to_host(image)).astype(np.float32))

        return distances_by_mosaic(masks, transform, max_side=300)

    def connected_parts(self, masks):
        return parts_by_strip(masks, lambda strip: self.from_host(label(self.to_host(strip))[0]))

    def to_host(self, array):
        return _on_host(array)
