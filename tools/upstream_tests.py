"""Run torchrl's own tests with the plugin: python tools/upstream_tests.py TORCHRL_CHECKOUT [FILE ...]

One parameter set of each test function runs, unless it needs a GPU, Ray, a network or a missing library. What fails
runs again on stock, and if it passes there, once more with the plugin. Each difference must be in
upstream_differences.json, with its reason.

Results are added to a file as they come, and a run goes on from what that file holds. The tests run in Linux
namespaces whose only network is loopback.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DIFFERENCES = ROOT / "tools" / "upstream_differences.json"
#: These download data sets, and install torchrl.
LEFT_OUT = ("test/libs/test_datasets.py", "test/test_setup.py")
#: Each round runs the tests that gave this result in the round before.
ROUNDS = {"plugin": None, "stock": "failed", "plugin again": "passed"}
DIFFERS, UNSTEADY = "fail only with the plugin", "fail with the plugin only at times"
VERDICTS = {
    ("passed",): "pass",
    ("skipped",): "are skipped",
    ("failed", "failed"): "fail on stock too",
    ("failed", "skipped"): "fail on stock too",
    ("failed", "passed", "failed"): DIFFERS,
    ("failed", "passed", "passed"): UNSTEADY,
    ("failed", "passed", "skipped"): UNSTEADY,
}


class Results:
    """A file with a line of JSON for each run of a test, and for each file of tests that is finished or forgotten."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.runs: dict[str, dict[str, dict[str, str]]] = {}  # by function, and by round
        self.finished: set[str] = set()
        for line in path.read_text().splitlines() if path.exists() else ():
            self._take(json.loads(line))

    def add(self, **row: str) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(row) + "\n")
        self._take(row)

    def _take(self, row: dict[str, str]) -> None:
        if "finished" in row:
            self.finished.add(row["finished"])
        elif "forget" in row:
            del self.runs[row["forget"]]
            self.finished.discard(file_of(row["forget"]))
        else:
            self.runs.setdefault(row["test"].partition("[")[0], {})[row["round"]] = row

    def verdict(self, function: str) -> str:
        return VERDICTS.get(tuple(run["result"] for run in self.runs[function].values()), "wait for a second run")

    def functions(self, files: Iterable[str]) -> list[str]:
        return [function for file in files for function in self.runs if file_of(function) == file]


def file_of(test: str) -> str:
    return test.partition("::")[0]


def test_files(checkout: Path, chosen: list[str]) -> list[str]:
    found: list[Path] = []
    for path in (checkout / name for name in chosen or ["test"]):
        if not path.exists():
            sys.exit(f"{path} does not exist. Name files and folders from the root of the checkout, as test/rb.")
        found += sorted({*path.rglob("test_*.py"), *path.rglob("*_test.py")}) if path.is_dir() else [path]
    names = dict.fromkeys(path.relative_to(checkout).as_posix() for path in found)
    return [name for name in names if name not in LEFT_OUT]


def run_file(checkout: Path, file: str, results: Results, seconds: float) -> None:
    from upstream_session import outcomes

    before = None
    for name, result in ROUNDS.items():
        runs = {function: results.runs[function] for function in results.functions([file])}
        done = {function for function, rounds in runs.items() if name in rounds}
        due = {
            rounds[before]["test"]
            for rounds in runs.values()
            if name not in rounds and before in rounds and rounds[before]["result"] == result
        }
        if due or not before:
            options = {"plugin": name != "stock", "seconds": seconds, "done": done, "only": due or None}
            for outcome in outcomes(checkout / file, checkout, **options):
                if not before or outcome.test in due:
                    results.add(round=name, **outcome._asdict())
                    due.discard(outcome.test)
            for test in due:  # a file that was not collected the last time now is, or the other way round
                results.add(round=name, test=test, result="passed" if test == file else "failed", detail="")
        before = name
    results.add(finished=file)


def report(results: Results, files: list[str], listed: dict[str, str]) -> bool:
    """Print the counts and what disagrees with the list. True if all has run, and nothing does."""
    verdicts = {function: results.verdict(function) for function in results.functions(files)}
    unlisted = [function for function, verdict in verdicts.items() if verdict == DIFFERS and function not in listed]
    outdated = [function for function in listed if verdicts.get(function) == "pass"]
    for function in unlisted:
        run = results.runs[function]["plugin again"]
        print(f"\nNOT LISTED {run['test']}\n{run['detail']}")
    for function in outdated:
        print(f"LISTED, BUT PASSES {function}")
    for function in (function for function, verdict in verdicts.items() if verdict == UNSTEADY):
        print(f"UNSTEADY {function}")
    counts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(verdicts.values()).most_common())
    finished = len(results.finished.intersection(files))
    print(f"{finished} of {len(files)} files have run. Of {len(verdicts)} functions, {counts}.")
    print(f"{len(unlisted)} differences are not listed.")
    return finished == len(files) and not unlisted and not outdated


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("files", nargs="*", help="files and folders, as test/rb; by default all")
    parser.add_argument("--results", type=Path, default=Path("upstream_results.jsonl"))
    parser.add_argument("--seconds", type=float, default=120, help="after which a test hangs")
    parser.add_argument("--retry", action="store_true", help="run the differences again, as after a mend")
    parser.add_argument("--report", action="store_true", help="run nothing, and report the results so far")
    options = parser.parse_args()
    checkout, results = options.checkout.resolve(), Results(options.results.resolve())
    files = test_files(checkout, options.files)
    if not options.report:
        sys.path.insert(0, str(ROOT))
        if os.getpid() != 1:  # start again as the first process of new namespaces, with which all others end
            from tests.cluster.conftest import ISOLATED

            os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv])
        for function in results.functions(files) if options.retry else ():
            if results.verdict(function) in (DIFFERS, UNSTEADY):
                results.add(forget=function)
        run_offline(checkout, [file for file in files if file not in results.finished], results, options.seconds)
    return 0 if report(results, files, json.loads(DIFFERENCES.read_text())) else 1


def run_offline(checkout: Path, files: list[str], results: Results, seconds: float) -> None:
    from tests.cluster.driver import set_up_loopback

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        os.chdir(home)
        set_up_loopback()
        for entry in checkout.iterdir():  # some tests name files from the root of the checkout
            if entry.is_dir() and entry.name != "torchrl" and not entry.name.startswith("."):
                Path(entry.name).symlink_to(entry)
        os.environ.update(HOME=home, TMPDIR=home, GLOO_SOCKET_IFNAME="lo", TP_SOCKET_IFNAME="lo")
        tempfile.tempdir = home
        import tensordict  # noqa: F401 - once, for all sessions

        for file in files:
            run_file(checkout, file, results, seconds)
            print(file, dict(Counter(map(results.verdict, results.functions([file])))), flush=True)


if __name__ == "__main__":
    sys.exit(main())
