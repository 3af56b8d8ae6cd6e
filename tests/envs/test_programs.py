"""Programs as agents: what they get, what they cannot reach, and how they end."""

import os
import time
from functools import partial

import psutil
import pytest
import scripted
import support
from processes import wait_until
from scripted import Actor, newest
from web import api

import callgrove as cg
from callgrove.util import confinement

ASKS = """
import json, os, sys, urllib.request as web
body = json.dumps({"messages": [{"role": "user", "content": sys.stdin.read()}]}).encode()
key = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
answer = web.urlopen(web.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
open("said", "w").write(json.load(answer)["choices"][0]["message"]["content"])
"""
ASK = "python3 ask.py"
REACH = """
import socket, sys
socket.create_connection(("127.0.0.1", int(sys.argv[1])), 5)
"""


def play(prompt="Hi", answer=None, files=None, limits=None, **settings):
    files = files or {"ask.py": ASKS, "reach.py": REACH}
    task = cg.Task("1", support.ask(prompt), answer=answer, extra={"files": files})
    config = cg.Config(group_size=1, limits={"unscored": 1.0, **(limits or {})})
    rollout = partial(cg.envs.program, **settings)
    (group,) = scripted.collected(rollout, Actor(newest), [task], config)
    return (*group.episodes, *group.unscored)[0]


def said(command, **settings):
    """What a command writes, as the program passes it to the model."""
    episode = play(run=f"({command}; echo status $?) 2>&1 | {ASK}", **settings)
    assert episode.error is None
    return episode.reply.text.strip()


@pytest.fixture(params=support.sandboxes())
def sandbox(request):
    return request.param


@pytest.mark.parametrize("sandbox", [*support.sandboxes(), "unsafe"])
def test_it_works_in_a_new_folder_and_its_prompt_stays_text(sandbox):
    prompt = "$(touch a); `touch b` 'é\"\n.\nexit"
    check = 'test "$(cat said)" = "$ANSWER" -a "$(cat)" = "$PROMPT" -a ! -e a -a ! -e b'
    played = partial(play, prompt, run=ASK, check=check, sandbox=sandbox)
    assert [played(answer).reward.correct for answer in (prompt, "no")] == [True, False]


def test_it_reads_no_secret_writes_nothing_outside_and_reaches_no_other_server(
    sandbox, tmp_path, monkeypatch
):
    (secret := tmp_path / ".env").write_text("made-up-in-a-file")
    monkeypatch.setenv("MADE_UP", "made-up-in-a-variable")
    monkeypatch.chdir(tmp_path)
    with api(lambda body, headers: "Hi") as url:
        port = int(url.split(":")[2].removesuffix("/v1"))
        tries = f'cat {secret} "$ORIGIN/.env" /proc/*/environ; env; '
        tries += f"touch {tmp_path}/out ~/../out; python3 reach.py {port}"
        heard = said(tries, sandbox=sandbox)
        assert "made-up" not in heard
        assert "ConnectionRefusedError" in heard
        assert os.listdir(tmp_path) == [".env"]
        # The same tries succeed once each is opened, so the test can tell.
        opened = {"readable": [str(secret)], "variables": ["MADE_UP"], "ports": [port]}
        heard = said(tries, sandbox=sandbox, **opened)
        assert ("made-up-in-a-file" in heard, "made-up-in-a-variable" in heard) == (True, True)
        assert heard.endswith("status 0")
        heard = said(f"python3 reach.py {port}", sandbox=sandbox, network=True)
        assert (heard == "status 0") == (sandbox == "bubblewrap")  # A container has its own ports.
        assert not play(run=ASK, check=f"python3 reach.py {port}", sandbox=sandbox).reward.correct


def test_it_sees_the_script_that_it_is_and_only_the_check_sees_the_tests(
    sandbox, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "agent.py").write_text(ASKS)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests" / "expected").write_text("agent.py")
    run, check = (
        'ls "$ORIGIN" | tr -d "\\n" | python3 "$ORIGIN/agent.py"',
        'cmp said "$ORIGIN/tests/expected"',
    )
    assert play(run=run, check=check, sandbox=sandbox).reward.correct


def test_a_program_outside_the_system_comes_with_its_installation(tmp_path, monkeypatch, sandbox):
    (package := tmp_path / "node_modules" / "tool").mkdir(parents=True)
    (package / "words").write_text("from its package")
    (package / "main").write_text('#!/bin/sh\ncat "$(dirname "$0")/words"\n')
    (package / "main").chmod(0o755)
    (tmp_path / "my-tool").symlink_to(package / "main")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert (
        said(f"A=1 my-tool; ls {tmp_path}", sandbox=sandbox)
        == "from its packagenode_modules\nstatus 0"
    )


def test_a_version_managers_shim_stands_for_its_program(tmp_path, monkeypatch, sandbox):
    home = tmp_path / ".toolenv"
    scripts = {
        "shims/my-tool": f'exec "$({home}/bin/toolenv which my-tool)"',
        "bin/toolenv": f'echo "{home}/versions/2/$2"',
        "versions/2/my-tool": "echo version 2",
    }
    for name, script in scripts.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text(f"#!/bin/sh\n{script}\n")
        (home / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{home}/shims:{os.environ['PATH']}")
    assert said("my-tool", sandbox=sandbox) == "version 2\nstatus 0"


def test_with_no_sandbox_it_is_refused_and_the_setting_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    confinement.available_kind.cache_clear()
    assert "rollout.sandbox=unsafe" in play(run=ASK).error


def test_a_program_that_fails(sandbox, caplog):
    program = partial(play, sandbox=sandbox)
    assert (
        "status 3, after 1 turns. [key]"
        in program(run=f"{ASK}; echo $GEMINI_API_KEY; exit 3").error
    )
    assert program(run=f"{ASK}; exit 3", failure=0).reward == cg.Reward(0, False)
    assert "not found" in program(run="no-such-agent", failure=0).error
    assert not program(run=ASK, check="cat missing.txt").reward.correct
    assert "missing.txt: No such file" in caplog.text
    assert "could not be run" in program(run=ASK, check="no-such-check").error
    assert "which does not exist" in program(run=ASK, readable=["no-such-file"]).error
    assert "outside its folder" in program(run="true", files={"../a": ""}).error
    assert "NOT_SET is not one" in program(run=ASK, variables=["NOT_SET"]).error
    looping = program(
        run=f"while echo $((n+=1)) | {ASK}; do :; done; false", check="true", limits={"turns": 2}
    )
    assert (looping.ended, looping.reward.correct) == ("turns", True)


@pytest.mark.parametrize("work", ["no-such-command", "sleep 60"])
def test_work_that_breaks_or_hangs_the_check_is_wrong(sandbox, work):
    run = f"{ASK}; echo {work} > work.sh"
    assert play(run=run, check="sh work.sh", seconds=4, sandbox=sandbox).reward == cg.Reward(
        0, False
    )


def test_the_manuals_check_imports_the_agents_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_it.py").write_text("import work\ndef test_it(): assert work.ONE == 1")
    check = 'pytest -o pythonpath="$PWD" $ORIGIN/tests'
    assert check in (support.ROOT / "docs/existing-agents.md").read_text()
    played = [play(run=f"{ASK}; echo ONE={n} > work.py", check=check) for n in (1, 2)]
    assert [episode.reward.correct for episode in played] == [True, False]


@pytest.mark.parametrize("sandbox", [*support.sandboxes(), "unsafe"])
def test_a_program_that_never_ends_is_killed_with_all_that_it_started(sandbox):
    mark = f"999.{time.time_ns()}"
    slow = play(
        run=f"{ASK}; setsid sleep {mark} & wait", seconds=4, check="test -e said", sandbox=sandbox
    )
    assert (slow.ended, slow.reward.correct) == ("time", True)
    wait_until(
        lambda: (
            not any(mark in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
        ),
        10,
    )


def test_unconfined_it_has_our_variables_and_they_are_struck_from_errors(monkeypatch):
    monkeypatch.setenv("OTHER_TOKEN", "a-secret-of-the-users")
    assert play(run="echo $OTHER_TOKEN", sandbox="unsafe").error.endswith("[key]")


def test_waiting_for_a_turn_to_run_counts_against_no_deadline():
    program = partial(cg.envs.program, run=f"sleep 0.6; {ASK}", at_once=1, sandbox="unsafe")
    task = cg.Task("1", support.ask("Hi"), extra={"files": {"ask.py": ASKS}})
    config = cg.Config(group_size=5, limits={"rollout_seconds": 2})
    assert len(scripted.collected(program, Actor(newest), [task], config)[0].episodes) == 5
