"""Record the installed upstream methods as reviewed: python tools/accept_upstream.py [AREA ...]"""

import contextlib
import importlib
import json
import sys
from collections.abc import Iterator
from types import ModuleType

from torchrl_devicefix.swap import review
from torchrl_devicefix.swap.catalogue import AREAS, PACKAGE, Fix, area_fixes
from torchrl_devicefix.swap.fast_paths import stand_ins_of
from torchrl_devicefix.swap.overrides import Addition, overrides_of


def load(fix: Fix) -> bool:
    """Import a fix's overrides. False if its upstream is not installed or does without it."""
    with contextlib.suppress(ImportError):  # as from RLlib, where ray is installed without that extra
        importlib.import_module(fix.after)
    if fix.after not in sys.modules or (fix.not_needed and fix.not_needed()):
        return False
    if fix.source:
        importlib.import_module(f"{PACKAGE}.{fix.source}")
    return True


def targets(fix: Fix) -> Iterator[tuple[type | ModuleType, str]]:
    """The upstream attributes that a fix wraps or stands in for."""
    yield from ((o.target, o.name) for o in overrides_of[fix.name] if not isinstance(o, Addition))
    yield from ((s.target, name) for s in stand_ins_of[fix.name] for name in s.names)


def accept(area: str) -> None:
    fixes = area_fixes(area)
    if not all(load(fix) for fix in fixes):
        print(f"{area}: left as it is, because its fixes do not apply to what is installed")
        return
    rows = {}
    for target, name in (pair for fix in fixes for pair in targets(fix)):
        fingerprint = review.fingerprint(target, name)
        if fingerprint is None:
            sys.exit(f"{review.label(target, name)} does not exist")
        rows[review.label(target, name)] = fingerprint._asdict()
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(rows.items()))
    (review.FINGERPRINTS / f"{area}.json").write_text(f"{{\n{lines}\n}}\n")
    print(f"{area}: {len(rows)} methods")


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(AREAS):
        sys.exit(f"Unknown areas {sorted(unknown)}. The areas are {', '.join(AREAS)}.")
    for chosen in sys.argv[1:] or AREAS:
        accept(chosen)
