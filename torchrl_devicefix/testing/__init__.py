"""Catch device bugs without a GPU: a simulated accelerator, contract checks and a pytest plugin.

Importing this package registers nothing. The public names are listed in ``__init__.pyi``.
"""

import lazy_loader as _lazy_loader

# No __dir__: pytest reads every attribute of a plugin, which would import torchrl before the user's conftest.py.
__getattr__, _, __all__ = _lazy_loader.attach_stub(__name__, __file__)

pytest_plugins = [f"{__name__}.pytest_plugin"]
