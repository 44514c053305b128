"""Set up a virtual environment beside this file, and run a task in it.

python3 run.py demo [--weights FILE]
python3 run.py generate [--help]
python3 run.py test [pytest's arguments]
python3 run.py stress [--minutes N]
python3 run.py lint
python3 run.py docs
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
#: The extra that a task needs, unless it has the task's name.
EXTRAS = {"stress": "test"}
TASKS = {
    "demo": [[str(ROOT / "examples" / "gpt2_embedding.py")]],
    "test": [["-m", "pytest", "--quiet", "--numprocesses=auto"]],
    "generate": [["-m", "examples.transformer"]],
    "stress": [["-m", "tests.stress"]],
    "docs": [["-m", "mkdocs", "build", "--strict"]],
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
}


def prepare(extra: str) -> Path:
    """The Python of an environment that has this extra."""
    home = ROOT / ".venv-{}.{}".format(*sys.version_info)
    python = home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    stamp, project = home / f"{extra}.installed", (ROOT / "pyproject.toml").read_bytes()
    if not stamp.exists() or stamp.read_bytes() != project:
        print(f"Installing into {home.name}; this happens once.", flush=True)
        if not any(home.glob("*.installed")):
            venv.create(home, with_pip=True)
        pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        subprocess.run([*pip, "--no-compile", "--editable", f"{ROOT}[{extra}]"], check=True)
        stamp.write_bytes(project)
    return python


def main(task: str = "", *arguments: str) -> "int | str | None":
    if task not in TASKS:
        return __doc__
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"This is Python {sys.version.split()[0]}. Use 3.11 or later."
    try:
        python = prepare(EXTRAS.get(task, task))
        for command in TASKS[task]:
            directory = None if task == "demo" else ROOT  # --weights may be a relative path.
            subprocess.run([python, *command, *arguments], cwd=directory, check=True)
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
