import asyncio
import socket
import time
from functools import partial

import psutil
import pytest
import support

import callgrove as cg
from callgrove.envs import Sandbox
from callgrove.util import confinement


@pytest.fixture
def run():
    support.need_sandbox()
    return lambda command, files=None, keep=False, **limits: asyncio.run(
        Sandbox(**limits).run(command, files, keep=keep)
    )


def test_files_go_in_and_come_back_and_links_do_not(run):
    ran = run(
        "cat a/b; echo 2 > c; rm gone; ln -s a/b link; exit 3", {"a/b": "é", "gone": ""}, True
    )
    assert (ran.status, ran.output, ran.files) == (3, "é", {"a/b": "é".encode(), "c": b"2\n"})
    with pytest.raises(cg.InputError, match="outside"):
        run("true", {"../a": ""})


def test_it_sees_neither_our_files_nor_our_variables_nor_our_server(run, tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("the secret")
    monkeypatch.setenv("OUR_KEY", "the secret")
    assert "the secret" not in run(f"env; cat {tmp_path}/secret").output
    assert run(f"cat {tmp_path}/secret", readable=[tmp_path]).output == "the secret"
    assert run(f"echo > {tmp_path}/secret", readable=[tmp_path]).status
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f'python3 -c "import socket; socket.create_connection({server.getsockname()})"'
        assert run(connect, kind="unsafe").status == 0
        assert run(connect).status == 1


@pytest.mark.parametrize("kind", ["auto", "unsafe"])
def test_time_memory_and_output_are_limited(run, kind):
    run = partial(run, kind=kind)
    ran = run("echo begun; sleep 987.5 & sleep 987.5", seconds=1.5)
    assert ran.status is None
    assert ran.output.startswith("begun\n\n[Stopped")
    deadline = time.monotonic() + 5
    while any("987.5" in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"])):
        assert time.monotonic() < deadline
    assert "MemoryError" in run("python3 -c 'bytearray(2**29)'", megabytes=256).output
    ran = run("yes", output_bytes=1000)
    assert ran.status is None
    assert len(ran.output) < 1100
    assert run("head -c 70000000 /dev/zero > large").status


def test_without_a_sandbox_code_is_refused_unless_asked_for(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    confinement.available_kind.cache_clear()
    with pytest.raises(cg.InputError, match=r"(?s)none works here.*rollout.sandbox=unsafe"):
        Sandbox()
    with pytest.raises(cg.InputError, match="Choose from"):
        Sandbox("none")
    assert asyncio.run(Sandbox("unsafe").run("echo 1")).output == "1\n"


def test_a_sandbox_that_does_not_start_is_not_the_models_failure(run, tmp_path, monkeypatch):
    with pytest.raises(cg.InputError, match="does not exist"):
        run("true", readable=[tmp_path / "missing"])
    assert run("true").status == 0
    monkeypatch.setattr(confinement, "_SYSTEM", [])  # It then has no shell to start.
    with pytest.raises(cg.CallgroveError, match="did not start"):
        run("true")


def test_a_command_line_checker_is_a_reward(run):
    task = cg.Task("1", [], extra={"header": "x = ", "footer": "assert x == 4"})

    def score(text, run="python3 main.py"):
        check = cg.rewards.command(
            task, support.episode(text), run=run, file="main.py", rejects="exit"
        )
        return asyncio.run(check)

    replies = (
        "So:\n```python\n2 + 2\n```",
        "5",
        "exit(0)",
        "",
        "__import__('os').system('_') // 256",
    )
    assert list(map(score, replies)) == [True, False, False, False, False]
    with pytest.raises(cg.InputError, match="has no leen"):
        score("4", "leen main.py")
