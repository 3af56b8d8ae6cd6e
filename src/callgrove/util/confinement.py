"""What a confined command can see and reach, as the command line of bubblewrap or a container."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from callgrove.errors import InputError

FOLDER, SCRATCH = "/sandbox", "/scratch"
"""Not /work, since Python may be installed under a folder of that name."""
SYSTEM_FOLDERS = ("usr", "bin", "sbin", "lib", "lib32", "lib64", "opt")
"""The folders of a prepared root that are shown as they are. Every other is copied."""
_ENGINES = ("docker", "podman")
_IMAGE = "python:3.12-slim"
_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /etc/alternatives /etc/ld.so.cache".split()
_NAMES = "/etc/passwd /etc/group /etc/hosts".split()
"""Node.js does not start without its user's name, and servers look up `localhost`."""
_FOR_THE_NETWORK = "/etc/resolv.conf /etc/ssl/certs /etc/pki/tls/certs /etc/pki/ca-trust".split()


@dataclass(frozen=True)
class Confinement:
    kind: str = "auto"
    readable: Sequence[str] = ()
    """The host's files and folders, shown at their own paths. A `bin` in one is on the path."""
    megabytes: int = 4096
    """A container's memory."""
    disk_bytes: int = 2**31
    """The size of each folder that can be written, which is in memory."""
    network: bool = False
    writable: bool = False
    """Whether the command is root, and may write anywhere in its own copy of the system."""
    needed: Sequence[str] = ()
    """Further paths to show, which a command needs and the user has not named."""
    root: Path | None = None
    """For bubblewrap, a root file system whose programs take the place of the host's."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "kind", available_kind(self.kind))
        paths = [str(Path(path).expanduser().absolute()) for path in self.readable]
        if missing := [path for path in paths if not os.path.exists(path)]:
            raise InputError(f"`readable` names {missing[0]}, which does not exist.")
        object.__setattr__(self, "readable", paths)

    @property
    def is_container(self) -> bool:
        return self.kind.startswith(_ENGINES)

    @property
    def shares_ports(self) -> bool:
        """A container has a network of its own, which bubblewrap cannot route."""
        return self.kind == "unsafe" or (self.network and not self.is_container)

    def launcher(self, name: str, *, as_init: bool = False) -> list[str]:
        """The words to put before a command. `as_init` makes it process 1, which none can kill."""
        if self.kind == "unsafe":
            return []
        if self.is_container:
            return self._container(name, processes=4096 if as_init else 256)
        argv, size = _bubblewrap(), ["--size", str(self.disk_bytes)]
        argv += ["--as-pid-1"] if as_init else []
        argv += ["--share-net"] if self.network else []
        if self.writable:
            argv += ["--unshare-user", "--uid", "0", "--gid", "0", *size, "--tmpfs", "/"]
        argv += ["--proc", "/proc", "--dev", "/dev"]
        argv += [*size, "--tmpfs", "/dev/shm"] if as_init else []
        for place in (FOLDER, SCRATCH, "/tmp"):
            argv += [*size, "--tmpfs", place]
        argv += self._system() + _shown(_FOR_THE_NETWORK if self.network else ())
        argv += _shown(_NAMES if as_init and not self.root else ())
        argv += [word for path in self._outermost() for word in ("--ro-bind", path, path)]
        argv += [] if self.writable else ["--remount-ro", "/"]
        return [*argv, "--remount-ro", "/dev", "--chdir", FOLDER]

    def environment(self) -> dict[str, str] | None:
        """The launcher's variables. A container's client needs ours, and passes none on."""
        if self.is_container:
            return None
        path = [f"{folder}/bin" for folder in self.readable if Path(folder, "bin").is_dir()]
        path += [] if self.root else [str(Path(sys.executable).parent)]
        path += ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]
        fixed = {"HOME": "/tmp", "LANG": "C.UTF-8", "OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        return {"PATH": ":".join(path), "PYTHONDONTWRITEBYTECODE": "1", **fixed}

    def remove(self, name: str) -> None:
        """A container outlives a client that was killed."""
        if self.is_container:
            argv = [self.kind.partition(":")[0], "kill", name]
            subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def _outermost(self) -> list[str]:
        """What is in a folder that is shown may be a link, on which nothing can be mounted."""
        paths = set(map(Path, [*self.readable, *self.needed]))
        return sorted(str(path) for path in paths if paths.isdisjoint(path.parents))

    def _system(self) -> list[str]:
        if self.root is None:
            return _shown([*_SYSTEM, sys.base_prefix, sys.prefix])
        argv = []
        for name in SYSTEM_FOLDERS:
            if (folder := self.root / name).is_symlink():  # It must not lead to the host's.
                argv += ["--symlink", os.readlink(folder), f"/{name}"]
            else:
                argv += ["--ro-bind-try", str(folder), f"/{name}"]
        return argv

    def _container(self, name: str, processes: int) -> list[str]:
        engine, image = self.kind.split(":", 1)
        argv = [engine, "run", "--rm", "--interactive", "--pull=never", f"--name={name}"]
        argv += [f"--network={'bridge' if self.network else 'none'}", "--init=false"]
        argv += [f"--pids-limit={processes}", f"--memory={self.megabytes}m"]
        argv += ["--http-proxy=false"] if engine == "podman" else []  # They may hold a password.
        if not self.writable:
            argv += ["--cap-drop=ALL", "--read-only", f"--workdir={FOLDER}"]
        for place in [SCRATCH] if self.writable else [FOLDER, SCRATCH, "/tmp"]:
            argv.append(f"--tmpfs={place}:exec,mode=1777,size={self.disk_bytes}")
        argv += [f"--volume={path}:{path}:ro" for path in self._outermost()]
        return [*argv, "--entrypoint=", image]


def _bubblewrap() -> list[str]:
    program = shutil.which("bwrap") or "bwrap"
    return [program, "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]


def _shown(paths: Iterable[str]) -> list[str]:
    return [word for path in paths for word in ("--ro-bind-try", path, path)]


@cache
def available_kind(kind: str) -> str:
    engine, _, image = kind.partition(":")
    if kind == "unsafe":
        return kind
    if kind not in ("auto", "bubblewrap") and not (engine in _ENGINES and image):
        raise InputError(
            f"There is no sandbox {kind!r}. Choose from: auto, bubblewrap, docker:IMAGE, "
            "podman:IMAGE, unsafe."
        )
    causes = []
    for one in ["bubblewrap", *(f"{e}:{_IMAGE}" for e in _ENGINES)] if kind == "auto" else [kind]:
        engine, _, image = one.partition(":")
        argv = (
            [engine, "image", "inspect", image]
            if image
            else [*_bubblewrap(), *_shown(_SYSTEM), "true"]
        )
        try:
            subprocess.run(argv, capture_output=True, check=True, timeout=30)
        except subprocess.CalledProcessError as error:
            causes.append(f"{one}: {error.stderr.decode(errors='replace').strip()[:200]}")
        except (OSError, subprocess.TimeoutExpired):
            causes.append(f"{one}: it is not installed, or does not answer")
        else:
            return one
    raise InputError(
        "Code that a model wrote runs only in a sandbox, and none works here.\n  "
        + "\n  ".join(causes)
        + f"\nInstall bubblewrap 0.8 or later, or run `docker pull {_IMAGE}`. To let it run with "
        "your own rights and network, set rollout.sandbox=unsafe (or reward.sandbox)."
    )
