"""Install callgrove as its users do, in new environments outside the checkout.

    python checks/install.py wheel --torch torch-2.13.0+cpu-cp311-cp311-manylinux_2_28_x86_64.whl
    python checks/install.py extras ray server
    python checks/install.py newest

It needs pip, uv and git. docs/reliability.md has the results.
"""

import argparse
import json
import os
import resource
import shlex
import shutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
FLOORS = dict(dependency.split(">=") for dependency in PROJECT["dependencies"])
MAIN_JOB = "train steps=1 tasks_per_step=1 data.held_out=2 lora.rank=2".split()
TREE_TESTS = "tests/engine/learning/test_tree_equals_flat.py"
OLDEST_TESTS = ["tests/training/test_training.py", "tests/data", "tests/chat/test_parsing.py"]
OLDEST_TESTS += [TREE_TESTS]
NEWEST_TESTS = ["tests/util/test_private_apis.py", TREE_TESTS]
IMPORTS = {
    "audio": "soundfile, soxr",
    "browser": "miniwob, playwright.async_api",
    "envs": "gymnasium, omegaconf, reasoning_gym, skyrl_gym, textarena, websockets",
    "export": "callgrove.tools.exporting.gguf_vocabulary, callgrove.tools.exporting.gguf_weights",
    "hub": "datasets",
    "math": "math_verify",
    "mcp": "mcp",
    "quant": "bitsandbytes",
    "ray": "ray, ray.job_submission",
    "server": "uvicorn, callgrove.serving.service.routes, callgrove.tools.ui.app",
    "tensorboard": "torch.utils.tensorboard",
    "vision": "PIL.Image",
    "wandb": "wandb",
}
IMPORTS |= {
    "all": ", ".join(IMPORTS.values()),
    "alfworld": "alfworld.agents.environment.alfred_tw_env",
    "embodied": "minigrid.utils.baby_ai_bot, textworld",
    "swe": "swebench.harness.grading, swebench.harness.utils",
    "tau2": "addict, deepdiff, dotenv, loguru, pandas, toml",
    "verifiers": "verifiers.v1",
    "bench": "bitsandbytes, gguf, matplotlib, PIL.Image, trl",
    "dev": "hypothesis, importlinter, mypy, playwright, pytest, ruff, schemathesis, trl, xdist",
}
ENV = Path("env")
"""Like every relative path here, in the temporary folder that a check runs in."""
PYTHON, CALLGROVE = ENV / "bin/python", ENV / "bin/callgrove"
PIP = [sys.executable, "-m", "pip", "--python", PYTHON]
PYTEST = [PYTHON, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
UV_INSTALL = ["uv", "pip", "install", "--quiet", "--python", PYTHON]


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def new_environment() -> None:
    shutil.rmtree(ENV, ignore_errors=True)
    run(sys.executable, "-m", "venv", "--without-pip", ENV)


def build() -> Path:
    """The wheel, built from the sdist."""
    run("uv", "build", "--quiet", "--python", sys.executable, "--out-dir", "dist", ROOT)
    return next(Path("dist").resolve().glob("*.whl"))


def git_url() -> str:
    return f"git+{ROOT.as_uri()}@{output('git', '-C', ROOT, 'rev-parse', 'HEAD').strip()}"


def installed() -> dict[str, str]:
    packages = json.loads(output(*PIP, "list", "--format", "json"))
    return {each["name"].lower().replace("_", "-"): each["version"] for each in packages}


def megabytes(folder: Path) -> str:
    files = (path for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return f"{sum(path.stat().st_size for path in files) / 1e6:,.0f} MB"


def seconds(*command: str | Path) -> str:
    """Medians of five runs, after one that fills the file cache."""
    walls, cpus = [], []
    for _ in range(6):
        start, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
        output(*command)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        walls.append(time.perf_counter() - start)
        cpus.append(after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)
    return f"{statistics.median(walls[1:]):.2f} s wall, {statistics.median(cpus[1:]):.2f} s CPU"


def main_job(args: argparse.Namespace) -> None:
    print(output(*PIP, "check").strip())
    output(CALLGROVE, "--help")
    output(CALLGROVE, "train", "--help")
    run(*shlex.split(args.wrap), CALLGROVE, *MAIN_JOB)


def contents(args: argparse.Namespace) -> None:
    """The wheel holds the files that git tracks in src/, and the sdist all that it tracks."""
    wheel = build()
    sdist = next(wheel.parent.glob("*.tar.gz"))
    tracked = set(output("git", "-C", ROOT, "ls-files").splitlines())
    package = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(sdist) as tarred:
        in_wheel = {name for name in zipped.namelist() if ".dist-info/" not in name}
        in_sdist = {name.partition("/")[2] for name in tarred.getnames()} - {"PKG-INFO"}
    for path, found, expected in (wheel, in_wheel, package), (sdist, in_sdist, tracked):
        if found != expected:
            sys.exit(f"{path.name} differs from git in {sorted(found ^ expected)}")
        print(f"{path.name}: {len(found)} files, {path.stat().st_size / 1e6:.2f} MB")


def wheel(args: argparse.Namespace) -> None:
    """pip installs the wheel, which trains. Also its size and import time."""
    new_environment()
    run(*PIP, "install", "--quiet", "--no-compile", args.torch, build())
    packages, site = installed(), next(ENV.glob("lib/*/site-packages"))
    print(f"{len(packages)} packages, with torch {packages['torch']}")
    print(f"{megabytes(ENV)}, of which torch is {megabytes(site / 'torch')}")
    # Not checked: torch ships a file in a newer Python's syntax, which pip passes over too.
    subprocess.run([PYTHON, "-m", "compileall", "-qq", site], check=False)
    print(f"{megabytes(ENV)} with bytecode, of which torch is {megabytes(site / 'torch')}")
    for code in "import callgrove", "import torch", "import callgrove.models.model":
        print(f"{code}: {seconds(PYTHON, '-c', code)}")
    print(f"callgrove --help: {seconds(CALLGROVE, '--help')}")
    main_job(args)


def git(args: argparse.Namespace) -> None:
    """pip installs the last commit by its URL, which trains."""
    new_environment()
    run(*PIP, "install", "--quiet", "--no-compile", args.torch, git_url())
    main_job(args)


def oldest(args: argparse.Namespace) -> None:
    """With each core dependency at its floor, it trains and passes the core's tests."""
    new_environment()
    pins = [f"{name}=={floor}" for name, floor in FLOORS.items()]
    run(*UV_INSTALL, args.torch, build(), *pins)
    print(*(f"{name}=={version}" for name, version in installed().items()))
    main_job(args)
    run(*UV_INSTALL, args.torch, *pins, "pytest", "hypothesis", "pillow")
    tests = [ROOT / path for path in args.names or OLDEST_TESTS]
    # Those need extras, and `hub` would lift pyarrow off its floor.
    core_only = ["-k", "not hugging_face_datasets and not math_small_decimals"]
    run(*PYTEST, *core_only, *tests)


def newest(args: argparse.Namespace) -> None:
    """With the newest torch and transformers, their private names work and the tree equals flat."""
    new_environment()
    run(*PIP, "install", "--quiet", "--no-compile", args.torch, "transformers")
    # Pinned, or pip could satisfy another dependency by going back to older ones.
    pins = [f"{name}=={installed()[name]}" for name in ("torch", "transformers")]
    run(*PIP, "install", "--quiet", "--no-compile", *pins, ROOT, "pytest", "hypothesis")
    print(*pins, f"peft=={installed()['peft']}")
    run(*PYTEST, *(ROOT / path for path in args.names or NEWEST_TESTS))


def uv_add(args: argparse.Namespace) -> None:
    """A new uv project resolves it, for every platform. Nothing is installed."""
    url = git_url()
    for extras in "", "[all]", "[verifiers]":
        project = tempfile.mkdtemp(prefix="project", suffix="0", dir=".")
        run("uv", "init", "--quiet", "--bare", "--python", sys.executable, project)
        run("uv", "add", "--quiet", "--no-sync", "--project", project, f"callgrove{extras} @ {url}")
        print(f"callgrove{extras} resolves")
    compile_ = ["uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    pins = output(*compile_, "--python", sys.executable, ROOT / "pyproject.toml").split()
    torch = next(pin for pin in pins if pin.startswith("torch=="))
    print(f"{len(pins) + 1} packages on this platform, with the index's {torch}")


def extras(args: argparse.Namespace) -> None:
    """Each extra installs in an environment of its own, and what it is for imports."""
    built, failed = build(), []
    for extra in args.names or PROJECT["optional-dependencies"]:
        new_environment()
        try:
            run(*UV_INSTALL, args.torch, f"{built}[{extra}]")
            print(f"{extra}: {len(installed())} packages, {megabytes(ENV)}")
            run(*PIP, "check")
            run(PYTHON, "-c", f"import callgrove, {IMPORTS[extra]}")
        except subprocess.CalledProcessError:
            failed.append(extra)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


def main() -> None:
    pins = (ROOT / "constraints.txt").read_text().splitlines()
    tested = next(pin for pin in pins if pin.startswith("torch=="))
    other_torch = {oldest: f"torch=={FLOORS['torch']}", newest: "torch"}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    for check in contents, wheel, git, oldest, newest, uv_add, extras:
        command = commands.add_parser(check.__name__.replace("_", "-"), help=check.__doc__)
        command.set_defaults(check=check)
        command.add_argument(
            "--torch",
            type=lambda given: os.path.abspath(given) if given.endswith(".whl") else given,
            default=other_torch.get(check, tested),
            help="a torch wheel; by default %(default)s, which on Linux brings CUDA",
        )
        command.add_argument("--wrap", default="", help="a command to train under, such as `nice`")
        if check in (oldest, newest, extras):
            command.add_argument("names", nargs="*", help="other tests, or only these extras")
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        try:
            args.check(args)
        except subprocess.CalledProcessError as error:
            sys.exit(f"Failed: {shlex.join(map(str, error.cmd))}")


if __name__ == "__main__":
    main()
