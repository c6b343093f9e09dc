"""Write what follows from the declarations of the fixes: python tools/generate.py [--check]

That is the index, the table in docs/fixes.md, and the fingerprints, which record the installed upstream as reviewed.
"""

import argparse
import ast
import contextlib
import importlib
import importlib.util
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from torchrl_devicefix.swap import review
from torchrl_devicefix.swap.catalogue import INDEX, PACKAGE, Fix, call_hook
from torchrl_devicefix.swap.gate import stand_ins_of
from torchrl_devicefix.swap.overrides import Addition, overrides_of

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "fixes.md"
HEADER = "| Name | On stock | With the fix |\n|---|---|---|\n"


def declared_fixes() -> Iterator[Fix]:
    """Read from the source, since some of it imports libraries that need not be installed."""
    for file in sorted((ROOT / PACKAGE).rglob("*.py")):
        parts = file.relative_to(ROOT / PACKAGE).with_suffix("").parts
        for statement in ast.parse(file.read_text()).body:
            match statement:
                case ast.Assign(value=ast.Call(func=ast.Name(id="Fix"), args=args, keywords=keywords)):
                    options = {"source": ".".join(parts), "after": f"torchrl.{parts[0]}"}
                    options |= {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}
                    yield Fix(*map(ast.literal_eval, args), **options)


def area_of(module: str) -> str:
    """The package of a module, two levels deep at most."""
    return ".".join(module.removeprefix(f"{PACKAGE}.").split(".")[:-1][:2])


def load(fix: Fix) -> bool:
    """Import a fix's overrides. False if its upstream is not installed or does without it."""
    with contextlib.suppress(ImportError):  # as from RLlib, where ray is installed without that extra
        importlib.import_module(fix.after)
    if fix.after not in sys.modules or call_hook(fix.not_needed):
        return False
    importlib.import_module(f"{PACKAGE}.{fix.source}")
    if fix.name == "dm_control.fast_step" and importlib.util.find_spec("dm_control"):
        importlib.import_module(f"{PACKAGE}.envs.dm_control.tasks.review").declare_all()
    if fix.name == "dm_control.cameras":
        importlib.import_module(f"{PACKAGE}.{fix.source}").declare_all()
    if fix.name == "gym.batch" and importlib.util.find_spec("gymnasium") and importlib.util.find_spec("mujoco"):
        importlib.import_module(f"{PACKAGE}.envs.gym.batch.review").declare_all()
    return True


def targets(fix: Fix) -> Iterator[tuple[type | ModuleType, str]]:
    """The upstream attributes that a fix wraps or stands in for."""
    yield from ((o.target, o.name) for o in overrides_of[fix.name] if not isinstance(o, Addition))
    yield from ((s.target, name) for s in stand_ins_of[fix.name] for name in s.names)


def fingerprints(fixes: list[Fix]) -> str:
    rows = {}
    for target, name in (pair for fix in fixes for pair in targets(fix)):
        fingerprint = review.fingerprint(target, name)
        if fingerprint is None:
            sys.exit(f"{review.label(target, name)} does not exist")
        rows[review.label(target, name)] = fingerprint._asdict()
    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(rows.items())) + "\n}\n"


def generated() -> dict[Path, str]:
    fixes = list(declared_fixes())
    rows = [{key: value for key, value in vars(fix).items() if value and key != "remedy"} for fix in fixes]
    table = "".join(f"| `{fix.name}` | {fix.reason} | {fix.remedy} |\n" for fix in sorted(fixes, key=lambda f: f.name))
    files = {
        INDEX: "[\n" + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n]\n",
        PAGE: re.sub(re.escape(HEADER) + r"(?:\|.*\n)*", lambda _: HEADER + table, PAGE.read_text()),
    }
    areas = defaultdict(list)
    for fix in fixes:
        areas[area_of(fix.source)].append(fix)
    # An area whose upstream is not installed keeps the fingerprints that it has.
    loaded = [area for area, own in areas.items() if all(map(load, own))]
    return files | {review.FINGERPRINTS / f"{area}.json": fingerprints(areas[area]) for area in loaded}


def stale() -> dict[Path, str]:
    return {file: text for file, text in generated().items() if not file.exists() or file.read_text() != text}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    check, changes = parser.parse_args().check, stale()
    for file, text in changes.items():
        print(f"{file} is out of date" if check else f"Writing {file}")
        if not check:
            file.write_text(text)
    sys.exit(check and bool(changes))
