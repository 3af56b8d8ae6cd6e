"""Run a command on the head of a real two-node Ray cluster that has no route out.

    sudo python benchmarks/two_nodes.py callgrove train cluster.nodes=2 staleness=1

The nodes are network namespaces joined by veth. Models must already be in the cache.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

HOSTS = ("10.77.0.1", "10.77.0.2")
ADDRESS = f"{HOSTS[0]}:6379"
# A node without these contacts outside addresses; see "Nothing is reported" in docs/scaling.md.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9"}


@dataclass(frozen=True)
class Cluster:
    namespaces: tuple[str, str]
    env: dict[str, str]

    def on(self, node: int, command: Sequence[object]) -> list[str]:
        settings = (f"{key}={value}" for key, value in self.env.items())
        return ["ip", "netns", "exec", self.namespaces[node], "env", *settings, *map(str, command)]

    def pids(self, node: int) -> list[int]:
        listed = subprocess.check_output(["ip", "netns", "pids", self.namespaces[node]])
        return list(map(int, listed.split()))

    def kill(self, node: int) -> None:
        for pid in self.pids(node):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


@contextmanager
def two_nodes(hidden: Path | None = None, jobs: bool = False) -> Iterator[Cluster]:
    """The second node sees an empty folder at `hidden`. `jobs` serves `ray job submit`."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        env = {**QUIET, "HOME": home, "HF_HOME": cache, "HF_HUB_OFFLINE": "1", "PATH": path}
        names = f"callgrove-{os.getpid()}-a", f"callgrove-{os.getpid()}-b"
        cluster = Cluster(
            names, env | {"RAY_ADDRESS": ADDRESS, "RAY_AUTH_TOKEN": secrets.token_hex()}
        )
        for node, name in enumerate(names):
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            stack.callback(cluster.kill, node)
        ip(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
        for name, host in zip(names, HOSTS, strict=True):
            for words in (f"addr add {host}/24 dev wire", "link set wire up", "link set lo up"):
                ip(f"-n {name} {words}")

        start = ["ray", "start", "--num-cpus=1", f"--object-store-memory={200 * 10**6}"]
        head = ["--head", "--port=6379", f"--temp-dir={home}", f"--include-dashboard={jobs}"]
        # Real nodes each unpack a job's files on their own disk.
        hide: list[object] = []
        for folder in filter(None, (hidden, Path(home, "session_latest", "runtime_resources"))):
            hide += ["sh", "-c", 'mkdir -p "$0" && mount -t tmpfs none "$0" && exec "$@"', folder]
        for node, command in enumerate([[*start, *head], [*hide, *start, f"--address={ADDRESS}"]]):
            with Path(home, f"node-{node}.log").open("w+") as log:
                words = cluster.on(node, [*command, f"--node-ip-address={HOSTS[node]}"])
                if subprocess.run(words, stdout=log, stderr=log, cwd=home).returncode:
                    raise RuntimeError(Path(log.name).read_text())
        yield cluster


if __name__ == "__main__":
    with two_nodes(jobs=sys.argv[1:3] == ["ray", "job"]) as running:
        sys.exit(subprocess.run(running.on(0, sys.argv[1:])).returncode)
