"""Runs a seeded sample of torchrl's device-parametrised tests on the CPU and on the simulated device.

    python tools/upstream_on_sim.py --sample 1000 COPY_OF_TORCHRL_TESTS/objectives ...

Copy the tests out of torchrl's checkout first, so that they import the installed torchrl. Other arguments go
to pytest. Set TORCHRL_DEVICEFIX=0 to run on stock torchrl.
"""

from __future__ import annotations

import argparse
import random
from collections.abc import Iterator
from typing import Any

import pytest
from upstream_session import outcome_of

from torchrl_devicefix.testing import simulated_device
from torchrl_devicefix.testing.simulator import memory


class OnBothDevices:
    def __init__(self, sample: int, seed: int) -> None:
        self.sample, self.seed = sample, seed
        self.device = simulated_device()
        self.population = self.passed_on_cpu = self.used_device = 0
        self.failures: dict[str, str] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        eligible = [item for item in items if any(_cpu_parameters(item))]
        self.population = len(eligible)
        chosen = random.Random(self.seed).sample(range(len(eligible)), min(self.sample, len(eligible)))
        items[:] = [eligible[index] for index in sorted(chosen)]

    def pytest_runtest_protocol(self, item: Any) -> bool:
        if _problem(item) is None:
            self.passed_on_cpu += 1
            for name in list(_cpu_parameters(item)):
                is_text = isinstance(item.callspec.params[name], str)
                item.callspec.params[name] = str(self.device) if is_text else self.device
            memory.release_claim()
            problem = _problem(item)
            self.used_device += memory.is_claimed()
            if problem:
                self.failures[item.nodeid] = problem
                print(f"\nFAILED {item.nodeid}\n{problem}", flush=True)
        return True


def _cpu_parameters(item: pytest.Item) -> Iterator[str]:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return (name for name, value in parameters.items() if "device" in name and str(value) in ("cpu", "cpu:0"))


def _problem(item: pytest.Item) -> str | None:
    outcome = outcome_of(item)
    return None if outcome.result == "passed" else outcome.detail or outcome.result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--sample", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, for_pytest = parser.parse_known_args()
    run = OnBothDevices(options.sample, options.seed)
    pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *for_pytest], plugins=[run])
    print(
        f"Of {min(options.sample, run.population)} tests drawn from {run.population}, {run.passed_on_cpu} pass on "
        f"the CPU, and {run.passed_on_cpu - len(run.failures)} of those on {run.device}. "
        f"{run.used_device} put a tensor there."
    )


if __name__ == "__main__":
    main()
