"""Running Python in a fresh interpreter."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent
SEARCH_PATH = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "site")))


def python(*arguments, cwd=None, check=True, **environment):
    """Run the interpreter with this checkout on its path. A variable set to None is removed."""
    merged = {**os.environ, "PYTHONPATH": SEARCH_PATH, **environment}
    env = {name: value for name, value in merged.items() if value is not None}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_code(code, **options):
    return python("-c", textwrap.dedent(code), **options)
