import os
import subprocess
import sys

import pytest
import torch

from callgrove.models import devices
from callgrove.util import threads
from callgrove.util.containers import cpu_quota

V1 = {"cpu/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("listing", "files", "threads"),
    [
        ("0::/", {"cpu.max": "max 100000\n"}, None),
        ("0::/", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "800000 100000"}, 1),
        ("3:cpu,cpuacct:/job", V1 | {"cpu/job/cpu.cfs_quota_us": "400000\n"}, 4),
        ("3:cpu,cpuacct:/job", V1 | {"cpu/job/cpu.cfs_quota_us": "-1\n"}, None),
    ],
)
def test_the_quota_is_the_least_of_any_group_above(tmp_path, listing, files, threads):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpu_quota(tmp_path) == threads


def test_torch_keeps_to_the_quota_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.setattr(devices, "cpu_quota", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    devices.keep_to_cpu_quota()
    assert chosen == []
    monkeypatch.delenv("OMP_NUM_THREADS")
    devices.keep_to_cpu_quota()
    assert chosen == [2]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    devices.keep_to_cpu_quota()
    assert chosen == [2]


def test_the_quota_is_set_before_torch_is_imported(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(threads, "cpu_quota", lambda: 1)
    threads.prepare_torchs_threads()
    assert "OMP_NUM_THREADS" not in os.environ  # Too late, so it is left to loading.
    monkeypatch.delitem(sys.modules, "torch")
    threads.prepare_torchs_threads()
    assert os.environ["OMP_NUM_THREADS"] == "1"


@pytest.mark.skipif(sys.platform != "linux", reason="Only there does torch use GNU OpenMP")
def test_torchs_threads_spin_briefly():
    env = {k: v for k, v in os.environ.items() if k != "GOMP_SPINCOUNT"}
    command = [sys.executable, "-c", "import callgrove, torch"]
    env["OMP_DISPLAY_ENV"] = "verbose"
    assert (
        "GOMP_SPINCOUNT = '1000'"
        in subprocess.run(command, env=env, capture_output=True, text=True).stderr
    )
