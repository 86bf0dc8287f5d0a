"""Run a command in the project's own virtual environment, which is set up on first use.

python3 run.py jaxbip study fitzhugh-nagumo
python3 run.py pytest
python3 run.py python -m benchmarks
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
EXTRAS = {"pytest": "[test]", "ruff": "[lint]", "mypy": "[lint]", "benchmarks": "[bench]"}
EXTRAS |= {"mkdocs": "[docs]", "jupyter": "[docs]"}


def main(command, *arguments):
    home = ROOT / ".venv-{}.{}".format(*sys.version_info)
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    extras = next((EXTRAS[word] for word in (command, *arguments) if word in EXTRAS), "")
    wanted = (ROOT / "pyproject.toml").read_text() + extras + os.environ.get("PIP_CONSTRAINT", "")
    stamp = home / f"installed-{hashlib.sha256(wanted.encode()).hexdigest()[:16]}"
    if not stamp.exists():
        print(f"Installing jaxbip{extras} into {home.name} ...", file=sys.stderr)
        if not any(home.glob("installed-*")):
            venv.create(home, with_pip=True)
        pip = [scripts / "python", "-m", "pip", "install", "--quiet", "--editable", f".{extras}"]
        if status := subprocess.call(pip, cwd=ROOT):
            return status
        stamp.touch()
    path = os.pathsep.join([str(scripts), os.environ.get("PATH", "")])  # for a notebook's kernel
    return subprocess.call([scripts / command, *arguments], env=os.environ | {"PATH": path})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
