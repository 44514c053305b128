"""Set up a virtual environment beside this file, and run a task in it.

python3 run.py demo [--weights FILE]
python3 run.py generate [--help]
python3 run.py finetune [--help]
python3 run.py test [--quick] [--optimised] [pytest's arguments]
python3 run.py compilers [h100 | v5e] [pytest's arguments]
python3 run.py gpu [--ranks N] [--seconds LIMIT]
python3 run.py stress [--minutes N]
python3 run.py lint
python3 run.py docs

`test --quick` takes about two minutes: it runs one case of every test but the slowest.
`test --optimised` compiles with XLA's usual optimisation, which the tests otherwise turn off.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
#: The extra that a task needs, unless it has the task's name.
EXTRAS = {"stress": "test"}
#: Each has an environment of its own, so that it runs with no more than its extra declares.
EXAMPLES = ("demo", "generate", "finetune")
TASKS = {
    "demo": [[str(ROOT / "examples" / "gpt2_embedding.py")]],
    "test": [["-m", "pytest", "--quiet", "--numprocesses=auto"]],
    "generate": [["-P", "-m", "examples.transformer"]],
    "finetune": [["-P", "-m", "examples.finetune"]],
    "stress": [["-m", "tests.stress"]],
    "docs": [["-m", "mkdocs", "build", "--strict"]],
    "lint": [["-m", "ruff", "check"], ["-m", "ruff", "format", "--check"], ["-m", "mypy"]],
}
#: The extras of each compiler's checks. A compiler is a JAX plugin, which would load in every
#: other task too, so each has an environment of its own.
COMPILERS = {
    "h100": "h100-checks",
    "v5e": "tpu-compiler,bench,demo,testing",
}
NO_NETWORK = ["unshare", "--net", "--map-root-user"]


def prepare(extra: str, suffix: str = "") -> Path:
    """The Python of an environment that has this extra. `suffix` names a separate environment."""
    suffix = f"-{extra}" if extra in EXAMPLES else suffix
    home = ROOT / (".venv-{}.{}".format(*sys.version_info) + suffix)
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


def check_compilers(*arguments: str) -> "int | str":
    """Run the checks of the compiler that is named first, or else of the H100's."""
    if sys.platform != "linux":
        return "The GPU and TPU compilers run on Linux only."
    name = "h100"
    if arguments and arguments[0] in COMPILERS:
        name, arguments = arguments[0], arguments[1:]
    pytest = [prepare(COMPILERS[name], f"-{name}"), "-m", "pytest", "--quiet", f"--compiler={name}"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.run([*NO_NETWORK, *pytest, *arguments], cwd=ROOT, env=environment).returncode


def count_gpus() -> int:
    """Ask NVIDIA's driver, which needs no package."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return 0
    failed = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    return 0 if failed else count.value


def check_on_gpu(*arguments: str) -> str:
    """Hand this process over to the checks on real NCCL, or return what they lack."""
    if not count_gpus():
        return (
            "gpu: found no NVIDIA GPU, so nothing was installed or checked.\n"
            "Use a Linux machine where nvidia-smi lists one, and CUDA_VISIBLE_DEVICES does not "
            "hide it.\nWith no GPU, `python3 run.py compilers` compiles for one, and "
            "`python3 run.py test tests/gpu` rehearses these checks on the CPU."
        )
    if not shutil.which("cc"):
        return "gpu: found no `cc` to build the generated C.\nInstall a C compiler, such as gcc."
    python = prepare("gpu-checks", "-gpu")
    os.chdir(ROOT)
    # With no process in between, a signal to this one reaches the launcher, and so ends the ranks.
    os.execv(python, [python, "-m", "tests.gpu", *arguments])


def main(task: str = "", *arguments: str) -> "int | str | None":
    if task not in (*TASKS, "compilers", "gpu"):
        return __doc__
    if sys.version_info < (3, 11):  # noqa: UP036
        return f"This is Python {sys.version.split()[0]}. Use 3.11 or later."
    try:
        if task == "compilers":
            return check_compilers(*arguments)
        if task == "gpu":
            return check_on_gpu(*arguments)
        environment = dict(os.environ)
        if task == "finetune" and any(a.split("=")[0] == "--compile-only" for a in arguments):
            if sys.platform != "linux":
                return "The GPU compiler runs on Linux only."
            python, environment["JAX_PLATFORMS"] = prepare(COMPILERS["h100"], "-h100"), "cpu"
        else:
            python = prepare(EXTRAS.get(task, task))
        # The examples take paths, which are relative to where the user stands.
        directory = None if task in EXAMPLES else ROOT
        if task in ("generate", "finetune"):
            paths = str(ROOT), os.environ.get("PYTHONPATH")
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        for command in TASKS[task]:
            subprocess.run(
                [python, *command, *arguments], cwd=directory, env=environment, check=True
            )
    except subprocess.CalledProcessError as error:
        return error.returncode
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
