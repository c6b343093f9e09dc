"""Print each lower bound of pyproject.toml as a pin."""

import re
from pathlib import Path

project = (Path(__file__).parent.parent / "pyproject.toml").read_text().partition("[project]")[2]
pins = {f"{name}=={version}" for name, version in re.findall(r'"([\w-]+)>=([\d.]+)', project)}
print(*sorted(pins), sep="\n")
