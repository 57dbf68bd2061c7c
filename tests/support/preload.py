"""Imported once by the fork server of `forking.py`. It must not import modalbridge."""

import gc
import os
from importlib import import_module

import numba

MODULES = """
gymnasium hypothesis jinja2 PIL.Image psutil pydantic.main pytest rich.progress safetensors.torch
scipy.special tianshou.algorithm torch.fx.experimental.symbolic_shapes torch.utils.tensorboard typer
"""
for name in MODULES.split():
    import_module(name)
numba.njit(lambda: 0)()  # Initializes the compiler, which loading a cached kernel also needs.
os.fsync = os.fstat  # As in conftest.py. Written data survives SIGKILL without it.
gc.freeze()
