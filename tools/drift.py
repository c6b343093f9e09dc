"""Say how the installed torchrl has moved away from the fixes: python tools/drift.py [--methods-only]

It lists the wrapped upstream methods that changed since their review, and the fixes whose tests stock now passes.
The exit status is 1 if there are any.
"""

import argparse
import importlib
import os
import sys
import warnings
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import pytest
from generate import load, targets

from torchrl_devicefix import SkippedFixWarning
from torchrl_devicefix.swap import review
from torchrl_devicefix.swap.catalogue import all_fixes
from torchrl_devicefix.swap.overrides import Addition, overrides_of

ROOT = Path(__file__).parent.parent


def changed_methods() -> list[str]:
    findings = []
    for fix in all_fixes().values():
        try:
            if not load(fix):
                if fix.after.startswith("torchrl") and fix.after not in sys.modules:
                    importlib.import_module(fix.after)  # it is not optional, so this raises the finding
                continue
        except Exception as error:
            findings.append(f"{fix.name}: does not load: {type(error).__name__}: {error}")
            continue
        for target, name in dict.fromkeys(targets(fix)):
            key = review.label(target, name)
            if change := describe(review.reviewed().get(key), review.fingerprint(target, name)):
                findings.append(f"{fix.name}: {key} {change}")
        for added in overrides_of[fix.name]:
            if isinstance(added, Addition) and review.fingerprint(added.target, added.name):
                findings.append(f"{fix.name}: {review.label(added.target, added.name)} now exists upstream")
        if problem := review.untested_version(fix):
            findings.append(problem)
    return list(dict.fromkeys(findings))


def describe(before: review.Fingerprint | None, now: review.Fingerprint | None) -> str | None:
    if now is None:
        return "is gone"
    if before is None:
        return "was never reviewed"
    if now.parameters != before.parameters:
        return f"takes ({now.parameters}) instead of ({before.parameters})"
    return None if now == before else "has other source"


class StockRuns:
    """A pytest plugin that sorts each fix's runs on stock by how they end."""

    def __init__(self) -> None:
        self.outcomes: defaultdict[str, defaultdict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._fixes: dict[str, tuple[str, ...]] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._fixes = {item.nodeid: item.get_closest_marker("fixes").args for item in session.items}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        from tests.stock import STOCK_PASSES

        if report.skipped or (report.passed and report.when != "call"):
            return
        outcome = "faulty" if report.passed else "right" if STOCK_PASSES in report.longreprtext else "unclear"
        for name in self._fixes[report.nodeid]:
            self.outcomes[name][outcome].append(report.nodeid)


def unneeded_fixes(pytest_arguments: list[str]) -> list[str]:
    runs = StockRuns()
    os.chdir(ROOT)
    status = pytest.main(["-q", "--tb=no", "-W", "ignore", "-m", "on_stock", *pytest_arguments], plugins=[runs])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return [f"the tests did not run (pytest's exit status is {int(status)})"]
    if unchecked := [name for name in all_fixes() if name not in runs.outcomes]:
        print(f"Not checked here, for want of a test that runs: {', '.join(unchecked)}")
    findings = []
    for name, outcomes in runs.outcomes.items():
        if set(outcomes) == {"right"}:
            findings.append(f"{name}: stock no longer needs it, and passes all of its tests")
            continue
        findings += [f"{name}: stock now passes {test}" for test in outcomes["right"]]
        findings += [f"{name}: stock fails {test} in a new way" for test in outcomes["unclear"]]
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to pytest.")
    parser.add_argument("--methods-only", action="store_true", help="do not run the tests on stock")
    options, pytest_arguments = parser.parse_known_args()
    warnings.simplefilter("ignore", SkippedFixWarning)
    # The tests go first, so that their conftest.py sets the process up before torchrl is imported.
    sections = {} if options.methods_only else {"Fixes that stock may not need": unneeded_fixes(pytest_arguments)}
    sections["Methods changed since their review"] = changed_methods()
    print(f"\ntorchrl {metadata.version('torchrl')}, tensordict {metadata.version('tensordict')}")
    for title, findings in sections.items():
        print(f"{title}:", *(findings or ["none"]), sep="\n  ")
    return int(any(sections.values()))


if __name__ == "__main__":
    sys.exit(main())
