"""Arrays that are stored on the training device if they fit in its memory."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .devices import CPU
from .state import Stateful

MAX_FREE_MEMORY_FRACTION = 0.5
_CHUNK_BYTES = 2**26


class DeviceArray(Stateful):
    """An array indexed along axis 0, whose reads return tensors on `device`.

    The data is copied to `device` if it needs at most `MAX_FREE_MEMORY_FRACTION` of the free
    memory there. Otherwise it stays in `array`, and each read is transferred.
    """

    state_attributes = ("_data",)

    def __init__(self, array: NDArray[Any], device: torch.device) -> None:
        self._device, self.nbytes = device, array.nbytes
        self._data: NDArray[Any] | Tensor = array
        if _fits_on_device(array, device):
            try:
                self._data = torch.tensor(array[:0], device=device).new_empty(array.shape)
            except torch.OutOfMemoryError:  # Another process allocated the free memory.
                return
            chunk = max(_CHUNK_BYTES * len(array) // max(array.nbytes, 1), 1)
            for start in range(0, len(array), chunk):
                self._data[start : start + chunk].copy_(torch.tensor(array[start : start + chunk]))

    def __getitem__(self, indices: NDArray[np.int64]) -> Tensor:
        if isinstance(self._data, Tensor):
            return self._data[torch.from_numpy(indices)]
        return torch.from_numpy(self._data.take(indices, axis=0)).to(self._device)

    def __setitem__(self, indices: NDArray[np.int64] | slice, values: Tensor) -> None:
        if isinstance(self._data, Tensor):
            self._data[indices if isinstance(indices, slice) else torch.from_numpy(indices)] = (
                values
            )
        else:
            self._data[indices] = values.cpu().numpy()


def _fits_on_device(array: NDArray[Any], device: torch.device) -> bool:
    if device.type == "cuda":
        return array.nbytes <= MAX_FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
    return device != CPU
