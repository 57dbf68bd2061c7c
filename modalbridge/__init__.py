"""Train a policy on some sensors, and run it on others.

`__init__.pyi` lists the public API. Each name is imported lazily, so that validating a
recipe never imports torch.
"""

import time

import lazy_loader

from .utils import read_tracking

_IMPORTED_AT = time.time()
# The stage cache needs the files that a plugin's modules read as they are imported.
read_tracking.install_audit_hook()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
