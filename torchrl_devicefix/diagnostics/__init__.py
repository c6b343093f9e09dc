"""Finding out where tensors live and when they travel, on any accelerator.

The public names are listed in ``__init__.pyi`` and load on first use, since only ``audit`` needs torchrl.
"""

import lazy_loader as _lazy_loader

__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
