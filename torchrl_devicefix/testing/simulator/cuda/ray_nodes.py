"""Ray counts a node's GPUs through NVML. Without them, an actor that asks for one would wait for ever."""

from __future__ import annotations

import contextlib
import sys

from torchrl_devicefix.swap.import_watch import ImportWatch
from torchrl_devicefix.testing.simulator.cuda import runtime

_MODULE = "ray._private.accelerators.nvidia_gpu"


def register() -> None:
    watch = ImportWatch([_MODULE], lambda _: contextlib.nullcontext(), _answer_for_nvml)
    sys.meta_path.insert(0, watch)
    watch.report()


def _answer_for_nvml() -> None:
    if manager := getattr(sys.modules.get(_MODULE), "NvidiaGPUAcceleratorManager", None):
        manager.get_current_node_num_accelerators = staticmethod(runtime.installed_count)
