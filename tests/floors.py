"""Print a constraint for the oldest version of each package that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]

if __name__ == "__main__":
    for requirement in (*project["dependencies"], *extras["hf"], *extras["grammar"]):
        print("==".join(re.fullmatch(r"([\w-]+)>=([\d.]+)", requirement).groups()))
