"""Gather the wheels that a GPU host with no network lacks. Run it where there is a network.

    make wheels
    make wheels ARGS="--python 3.11 --host freeze.txt"

It needs pip and uv. Unlike pip, uv reads a dependency's markers for another Python than its own.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parents[2]
WHEELS = ROOT / ".wheels"
BESIDE_THE_CORE = ("trl", "pytest", "hypothesis")
OLDEST_GLIBC = 17


def packages_in(listing: str) -> dict[str, str]:
    """Each package's version specifier, which may be empty."""
    found = {}
    for line in listing.splitlines():
        if not (line := line.partition("#")[0].strip()) or line.startswith("-"):
            continue
        try:
            package = Requirement(line)
        except InvalidRequirement:
            sys.exit(f"{line!r} is not a package. Write NAME or NAME==VERSION on each line.")
        # The index knows a build such as 2.11.0+cu130 as 2.11.0.
        found[canonicalize_name(package.name)] = str(package.specifier).partition("+")[0]
    return found


def resolve(host: dict[str, str], python: str, machine: str, glibc: int) -> dict[str, str]:
    """The host's versions where they will do, and otherwise the tested ones."""
    preferred = packages_in((ROOT / "constraints.txt").read_text())
    preferred |= {name: pin for name, pin in host.items() if pin}
    with tempfile.TemporaryDirectory() as scratch:
        # uv keeps each version that its output file already has, unless a requirement forbids it.
        lock, wanted = Path(scratch, "lock.txt"), Path(scratch, "wanted.txt")
        lock.write_text("\n".join(name + pin for name, pin in preferred.items()))
        wanted.write_text("\n".join([*BESIDE_THE_CORE, "torch" + host.get("torch", "")]))
        _run(
            *("uv", "pip", "compile", "--quiet", "--python", sys.executable),
            *("--python-version", python, "--python-platform", f"{machine}-manylinux_2_{glibc}"),
            # The tested llguidance has no wheel for an older glibc, and an earlier version has.
            *("--only-binary", "llguidance"),
            *("--output-file", lock, ROOT / "pyproject.toml", wanted),
        )
        return packages_in(lock.read_text())


def missing(needed: dict[str, str], host: dict[str, str]) -> list[str]:
    """A package that the host lists with no version is trusted to be recent enough."""
    return [name + pin for name, pin in needed.items() if host.get(name) not in ("", pin)]


def download(pins: list[str], python: str, machine: str, glibc: int) -> None:
    # pip matches a platform's name exactly, so each older one is named too.
    platforms = [f"manylinux_2_{minor}" for minor in range(glibc, OLDEST_GLIBC - 1, -1)]
    shutil.rmtree(WHEELS, ignore_errors=True)
    WHEELS.mkdir()
    if pins:
        _run(
            *("pip", "download", "--quiet", "--no-deps", "--only-binary", ":all:"),
            *(f"--platform={name}_{machine}" for name in [*platforms, "manylinux2014"]),
            *("--python-version", python, "--dest", WHEELS, *pins),
        )


def _run(tool: str, *arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", tool, *arguments]).returncode:
        sys.exit(f"{tool} failed, for the reason above.")


def main() -> None:
    formatter = argparse.ArgumentDefaultsHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], formatter_class=formatter)
    usual = Path(__file__).with_name("host.txt")
    parser.add_argument("--host", type=Path, default=usual, help="what `pip freeze` prints there")
    parser.add_argument("--python", default="3.12", help="the host's version")
    parser.add_argument("--machine", default="x86_64", help="what `uname -m` prints there")
    parser.add_argument("--glibc", type=int, default=28, help="the host has at least 2.GLIBC")
    parser.add_argument("--most-mb", type=float, default=60, help="of tracked files and wheels")
    args = parser.parse_args()
    if not args.host.is_file():
        sys.exit(f"There is no file {args.host}. On the host, run: pip freeze > {args.host.name}")

    target = args.python, args.machine, args.glibc
    if "torch" not in (host := packages_in(args.host.read_text())):
        sys.exit(f"{args.host} lists no torch, which is too large to carry. Install it there.")
    download(missing(resolve(host, *target), host), *target)
    wheels = sorted(WHEELS.iterdir(), key=lambda file: file.stat().st_size, reverse=True)
    listed = subprocess.check_output(["git", "-C", ROOT, "ls-files", "-z"], text=True)
    tracked = [file for name in listed.split("\0") if (file := ROOT / name).is_file()]
    own, total = (
        sum(f.stat().st_size for f in files) / 1e6 for files in (wheels, wheels + tracked)
    )
    print(f"{len(wheels)} wheels in {WHEELS}: {own:.1f} MB, and {total:.1f} MB with the checkout.")
    if total > args.most_mb:
        largest = ", ".join(file.name for file in wheels[:3])
        sys.exit(
            f"That is over {args.most_mb:g} MB. The largest are {largest}. List in {args.host} "
            "those that the host has, or raise --most-mb."
        )


if __name__ == "__main__":
    main()
