"""A stand-in for a GPU: its arrays refuse implicit copies to the host and mixing with NumPy's."""

import array_api_strict as strict
import numpy as np
import torch

from eclad_rapids.backend.device import Device

ELSEWHERE = strict.Device("device1")


class StrictDevice(Device):
    kind = "strict"

    def from_torch(self, tensor):
        return self.from_host(tensor.detach().numpy())

    def to_torch(self, array):
        return torch.from_numpy(self.to_host(array))

    def from_host(self, values):
        return strict.asarray(values, device=ELSEWHERE)

    def to_host(self, array):
        assert array.device == ELSEWHERE
        return np.from_dlpack(array.to_device(strict.Device("CPU_DEVICE"))).copy()
