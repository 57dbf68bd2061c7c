"""The library versions and hardware recorded in a run's results."""

import os
import platform
from functools import cache
from importlib.metadata import version
from typing import Any

import psutil
import torch

from ..nn.devices import resolve_device
from ..nn.layers import resolve_precision
from ..recipes.recipe import Recipe
from ..utils.errors import SettingError

_LIBRARIES = ("modalbridge", "torch", "numpy", "numba", "tianshou", "gymnasium")


_get_version = cache(version)  # Package metadata is slow to read.


def get_system_info(recipe: Recipe, threads: int | None = None) -> dict[str, Any]:
    """Describe this machine and the device of `recipe`. `threads` defaults to torch's count.

    Host names, user names and paths are omitted, because results are shared.
    """
    try:
        device = resolve_device(recipe.device)
    except SettingError:  # A cluster's login node may lack the compute nodes' device.
        device = resolve_device("cpu")
    return {
        "python": platform.python_version(),
        **{name: _get_version(name) for name in _LIBRARIES},
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": torch.cpu.get_capabilities().get("cpu_name") or platform.processor(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "threads": threads or torch.get_num_threads(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "auto_precision": resolve_precision("auto", device),
    }
