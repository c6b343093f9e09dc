"""Importing this package swaps its fixes into torchrl, whether torchrl is imported before or after.

The public names are listed in ``__init__.pyi`` and load on first use, so the import costs no torch import.
"""

import lazy_loader as _lazy_loader

from torchrl_devicefix.swap.catalogue import VERSION as _VERSION
from torchrl_devicefix.swap.switchboard import start as _start

__version__ = _VERSION
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)

_start()
