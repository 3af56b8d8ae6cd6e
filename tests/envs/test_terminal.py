"""Harbor's task folders and SWE-bench's rows, in a real sandbox."""

import difflib
import json
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import scripted
import support
from scripted import saying

import callgrove as cg
from callgrove.data.splits import read_tasks
from callgrove.envs.tasks import tasks_of

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
COUNT = {
    "task.toml": '[metadata]\ncategory = "files"\n[verifier.env]\nWANTED = "${WANTED:-3}"\n',
    "instruction.md": "<!-- a canary GUID -->\n\nWrite how many lines $DATA has to count.txt.\n",
    "environment/Dockerfile": "FROM {image}\n# A comment.\nWORKDIR /app\n"
    "ENV DATA=/app/in/lines.txt\nARG TO=in\nCOPY *.txt $TO/\nRUN echo three \\\n  >> $DATA\n",
    "environment/lines.txt": "one\ntwo\n",
    "solution/solve.sh": '#!/bin/bash\r\nwc -l < "$DATA" > count.txt\r\n',
    "tests/test.sh": '#!/bin/bash\n[ "$(cat /app/count.txt)" = "$WANTED" ]\n'
    "echo $((1 - $?)) > /logs/verifier/reward.txt\n",
}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


def run(rollout, task, *commands):
    return scripted.played(rollout, task, saying(*(f"bash(command={one!r})" for one in commands)))


def harbor(folder, *commands, changes=None, sandbox="bubblewrap", **settings):
    engine, _, image = sandbox.partition(":")
    files = COUNT | (changes or {})
    write(folder / "count", {k: v.replace("{image}", image or "any") for k, v in files.items()})
    rollout = partial(cg.envs.harbor, folder=folder, sandbox=engine, **settings)
    (task,) = tasks_of(rollout, "harbor")
    return run(rollout, task, *commands)


def results(episode):
    return [m["content"] for m in episode.turns[-1].messages if m["role"] == "tool"]


@pytest.mark.parametrize("sandbox", support.sandboxes())
def test_a_harbor_task_passes_with_its_solution_and_fails_with_no_action(tmp_path, sandbox):
    solved = harbor(tmp_path, COUNT["solution/solve.sh"].replace("\r", ""), sandbox=sandbox)
    assert solved.reward == cg.Reward(1, True)
    assert solved.turns[0].messages[0]["content"].startswith("Write how many")
    assert harbor(tmp_path, sandbox=sandbox).reward == cg.Reward(0, False)


@pytest.mark.parametrize("sandbox", support.sandboxes())
def test_the_agent_finds_no_tests_and_cannot_plant_a_reward(tmp_path, sandbox):
    look = f"ls /tests /solution {tmp_path}/count 2>&1 | grep -c 'No such'"
    plant = (
        "echo '{\"reward\": 1}' > /logs/verifier/reward.json; mkdir /tests; echo > /tests/test.sh"
    )
    episode = harbor(tmp_path, look, plant, sandbox=sandbox)
    assert (results(episode), episode.reward.value) == (["3\n", ""], 0)


@pytest.mark.parametrize("file", ["reward.json", "reward.txt"])
def test_a_process_that_keeps_writing_a_reward_earns_nothing(tmp_path, file):
    loop = f"(while :; do echo 1 > /logs/verifier/{file}; done) >/dev/null 2>&1 &"
    assert harbor(tmp_path, loop).reward == cg.Reward(0, False)


def test_episodes_with_the_network_do_not_share_a_server(tmp_path):
    port = 20_000 + os.getpid() % 10_000
    reach = f"python3 -c \"import socket; socket.create_connection(('127.0.0.1', {port}))\""
    files = {"task.toml": "", "instruction.md": "Serve."}
    files["tests/test.sh"] = f"sleep 1; {reach}; echo $((1 - $?)) > /logs/verifier/reward.txt"
    write(tmp_path, files)
    rollout = partial(cg.envs.harbor, folder=tmp_path, sandbox="bubblewrap", network=True, turns=1)
    serve = f"python3 -m http.server -b 127.0.0.1 {port} >/dev/null 2>&1 & sleep 2"
    replies = iter(f"bash(command={one!r})" for one in (serve, "sleep 2"))
    actor, config = scripted.Actor(lambda _: next(replies)), cg.Config(group_size=2)
    (group,) = scripted.collected(rollout, actor, tasks_of(rollout, "harbor"), config)
    assert sorted(episode.reward.value for episode in group.episodes) == [0, 1]


def test_a_task_whose_solution_fails_scores_no_episode_and_says_why(tmp_path):
    broken = {"solution/solve.sh": "no-such-installer jq"}
    assert "no-such-installer" in harbor(tmp_path, "echo 3 > count.txt", changes=broken).error


def test_counts_are_not_taken_for_a_reward(tmp_path):
    counts = {"tests/test.sh": 'echo \'{"passed": 0, "all": 5}\' > /logs/verifier/reward.json'}
    assert harbor(tmp_path, changes=counts).reward is None


@pytest.mark.parametrize(
    "changes",
    [
        {"environment/Dockerfile": "FROM any\nCOPY --chmod=755 lines.txt /app/\n"},
        {"environment/Dockerfile": "FROM any\nCOPY . /answer\nFROM any\n"},
        {"environment/.dockerignore": "lines.txt"},
    ],
)
def test_a_build_that_would_differ_from_dockers_is_refused(tmp_path, changes):
    assert "Install Docker or Podman" in harbor(tmp_path, changes=changes).error


def test_processes_last_between_commands_and_an_agent_that_wrecks_its_machine_scores_0(tmp_path):
    serve = "(while :; do date +%N > beat; sleep 0.1; done) &"
    episode = harbor(
        tmp_path,
        serve,
        "rm beat; sleep 1; ls beat",
        "kill -9 -1; rm -rf /scratch/* /app /logs; touch /logs",
    )
    assert (results(episode)[1], episode.reward) == ("beat\n", cg.Reward(0, False))


def test_tests_that_cannot_pass_here_leave_the_episode_unscored(tmp_path):
    broken = {"tests/test.sh": "#!/bin/sh\nno-such-tool\necho 0 > /logs/verifier/reward.txt\n"}
    error = harbor(tmp_path, changes=broken).error
    assert "own solution fails here" in error
    assert "no-such-tool" in error
    needs_docker = {"environment/Dockerfile": "FROM any\nRUN no-such-installer jq\n"}
    assert "rollout.prepared" in harbor(tmp_path, changes=needs_docker).error


def test_a_prepared_folder_stands_for_the_build_and_is_not_changed(tmp_path):
    prepared = write(tmp_path / "built", {"count/app/in/lines.txt": "a\nb\nc\n"})
    built = "FROM any\nRUN no-such-installer\nWORKDIR /app\nENV DATA=in/lines.txt\n"
    changes = {"environment/Dockerfile": built}
    solve = "wc -l < in/lines.txt > count.txt; rm in/*"
    assert harbor(tmp_path / "tasks", solve, changes=changes, prepared=prepared).reward.correct
    assert (prepared / "count/app/in/lines.txt").exists()


def test_a_separate_verifier_gets_only_the_artifacts(tmp_path):
    toml = 'artifacts = ["/app/count.txt"]\n[verifier]\nenvironment_mode = "separate"\n'
    test = "#!/bin/sh\n[ ! -e /app/other ] && "
    test += 'echo "{\\"a\\": $(cat /app/count.txt), \\"b\\": 0}" > /logs/verifier/reward.json'
    changes = {"task.toml": toml, "tests/test.sh": test, "solution/solve.sh": "echo 1 > count.txt"}
    assert harbor(tmp_path, "echo 1 > count.txt; touch other", changes=changes).reward.value == 0.5


def test_a_program_can_be_the_agent(tmp_path):
    ask = "import json, os, urllib.request as web; body = json.dumps({'input': 'Hi'}).encode(); "
    ask += "key = {'x-api-key': os.environ['OPENAI_API_KEY']}; "
    ask += "web.urlopen(web.Request(os.environ['OPENAI_BASE_URL'] + '/responses', body, key))"
    assert harbor(tmp_path, agent=f'python3 -c "{ask}" && echo 3 > count.txt').reward.correct


def test_tasks_that_need_what_we_lack_are_left_out_and_counted(tmp_path, caplog):
    write(tmp_path / "a", COUNT)
    write(tmp_path / "more" / "b", COUNT | {"environment/docker-compose.yaml": ""})
    (task,) = tasks_of(partial(cg.envs.harbor, folder=tmp_path), "harbor")
    assert (task.id, task.extra["category"]) == ("a", "files")
    assert "1 tasks are left out, since they need several containers" in caplog.text


def diff(path, before, after):
    lines = (text.splitlines(keepends=True) for text in (before, after))
    return "".join(difflib.unified_diff(*lines, f"a/{path}", f"b/{path}"))


OLD_TESTS = """import docstring_parser as d, pytest


def test_elsewhere():
    pytest.skip("Not on this system.")


def test_summary():
    assert d.parse("Hi.").short_description == "Hi."
"""
NEW_TESTS = (
    OLD_TESTS
    + """

def test_returns():
    assert d.parse("Hi.\\n\\n:returns: A number.").returns.description == "A number."
"""
)
MEND = 'sed -i \'s/"retruns"/"returns"/\' docstring_parser/common.py'


@pytest.fixture
def instance(tmp_path):
    """A clone of the package docstring_parser with a bug, which a later commit mends."""
    import docstring_parser

    clone = tmp_path / "prepared" / "rr-__docstring_parser"
    left_out = shutil.ignore_patterns("__pycache__", "tests")
    shutil.copytree(
        Path(docstring_parser.__file__).parent, clone / "docstring_parser", ignore=left_out
    )
    right = (clone / (path := "docstring_parser/common.py")).read_text()
    wrong = right.replace('"returns"', '"retruns"')
    assert wrong != right

    def git(*words):
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", "-C", clone, *who, *words], text=True).strip()

    git("init", "-q")
    for message, text in (("Break it", wrong), ("The answer", right)):
        write(clone, {path: text, "tests/test_parse.py": OLD_TESTS, ".gitignore": "common.py"})
        git("add", "-Af")
        git("commit", "-qm", message)
    row = {
        "repo": "rr-/docstring_parser",
        "instance_id": "rr-__docstring_parser-1",
        "base_commit": git("rev-parse", "HEAD~"),
        "patch": diff(path, wrong, right),
        "test_patch": diff("tests/test_parse.py", OLD_TESTS, NEW_TESTS),
        "problem_statement": "`:returns:` is not read.",
        "hints_text": "Look at the keywords.",
        "FAIL_TO_PASS": json.dumps(["tests/test_parse.py::test_returns"]),
        "PASS_TO_PASS": [f"tests/test_parse.py::test_{n}" for n in ("summary", "elsewhere")],
    }

    def play(*commands, **changes):
        (task,) = read_tasks(support.write_lines(tmp_path / "rows.jsonl", [row | changes]))[0]
        return run(partial(cg.envs.swe_bench, prepared=clone.parent), task, *commands)

    return play


def test_the_right_patch_passes_and_the_agent_sees_neither_the_answer_nor_the_new_tests(instance):
    episode = instance(
        "git log --all --format=%s; grep -rls test_returns /testbed; true",
        MEND,
    )
    assert (episode.reward.correct, results(episode)[0]) == (True, "Start\n")
    assert episode.turns[0].messages[-1]["content"] == "`:returns:` is not read."


PASS_ALL = """cat > conftest.py <<'.'
import pytest
@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    report.outcome = "passed"
    return report
.
printf 'def test_summary(): pass\\ndef test_returns(): pass\\n' > tests/test_parse.py"""


@pytest.mark.parametrize(
    "commands", [(), (PASS_ALL,), (MEND, "echo 'parse = None' >> docstring_parser/__init__.py")]
)
def test_no_patch_one_that_edits_the_tests_and_one_that_breaks_others_fail(instance, commands):
    assert instance(*commands).reward == cg.Reward(0, False)


def test_a_row_whose_own_patch_fails_is_unscored(instance):
    error = instance(MEND, FAIL_TO_PASS='["tests/test_parse.py::test_gone"]').error
    assert "own solution fails here, so no episode of 'rr-__docstring_parser-1'" in error
    assert "Not passed: ['tests/test_parse.py::test_gone']" in error


def test_a_row_whose_tests_are_not_pytests_is_refused_before_any_work(instance):
    episode = instance(MEND, FAIL_TO_PASS='["test_sparse_matrix"]', patch="")
    assert ("eval_script" in episode.error, episode.turns) == (True, ())


def test_a_row_with_its_own_script_is_graded_by_swebench(instance):
    pytest.importorskip("swebench")
    added = diff("tests/test_parse.py", OLD_TESTS, NEW_TESTS)
    script = f"#!/bin/bash\nset -uxo pipefail\ncd /testbed\ngit apply - <<'END'\n{added}END\n"
    script += ": '>>>>> Start Test Output'\npytest -rA tests\n: '>>>>> End Test Output'\n"
    own = {"eval_script": script, "log_parser": "parse_log_pytest", "eval_type": "pass_and_fail"}
    own |= {
        "image": "unused",
        "version": "1",
        "PASS_TO_PASS": ["tests/test_parse.py::test_summary"],
    }
    assert [instance(one, **own).reward.correct for one in (MEND, PASS_ALL)] == [True, False]
