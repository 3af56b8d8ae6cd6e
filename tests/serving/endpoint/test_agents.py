"""Agents that know nothing of callgrove. `make test-frameworks` installs the frameworks."""

import runpy
import shlex
from functools import partial
from pathlib import Path

import openai
import pytest
import scripted
import support
from scripted import Actor, newest

import callgrove as cg

AGENTS = support.ROOT / "examples" / "agents"
FRAMEWORKS = sorted(file.stem.removeprefix("with_") for file in AGENTS.glob("with_*.py"))


def play(rollout, prompt="Hi", say=newest, answer=None, **columns):
    task = cg.Task("1", support.ask(prompt), answer=answer, extra=columns)
    config = cg.Config(group_size=1, limits={"unscored": 1.0})
    (group,) = scripted.collected(rollout, Actor(say), [task], config)
    return (*group.episodes, *group.unscored)[0]


def test_a_function_gets_what_it_names(caplog):
    def clerk(prompt, base_url, api_key, city, mood="calm"):
        client = openai.OpenAI(base_url=base_url, api_key=api_key)
        client.responses.create(model="gpt", input=f"{prompt} {city} {mood}")
        if city == "Rome":
            raise ValueError("lost")

    agent = partial(cg.envs.agent, function=clerk)
    assert play(agent, city="Oslo").reply.text == "Hi Oslo calm"
    assert "takes `city`" in play(agent).error
    assert "ValueError: lost" in play(agent, city="Rome").error
    failed = play(partial(agent, failure=-1), city="Rome")
    assert (failed.reward, failed.ended) == (cg.Reward(-1, False), "failed")
    assert "earns rollout.failure for ValueError: lost" in caplog.text
    assert play(
        partial(
            agent, function=lambda **all: clerk(all["prompt"], all["base_url"], all["api_key"], "")
        )
    ).turns
    with pytest.raises(cg.InputError, match="your real provider"):
        cg.train(rollout={"use": "agent", "function": lambda prompt: 0})


def test_no_agent_imports_callgrove():
    assert len(FRAMEWORKS) == 6
    for file in (*AGENTS.glob("with_*.py"), AGENTS / "store.py"):
        assert "import callgrove" not in file.read_text()
        assert "from callgrove" not in file.read_text()


def command(framework):
    python = support.python_with("crewai" if framework == "crewai" else "frameworks")
    return shlex.join([str(Path(python).absolute()), str(AGENTS / f"with_{framework}.py")])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_calls_a_tool_and_its_history_is_spliced(framework):
    def say(prompt):
        return "It is that." if "Result: " in prompt else "price( item = 'tea' )"

    episode = play(
        partial(cg.envs.program, run=command(framework), readable=[str(AGENTS)]),
        "How much is tea?",
        say,
    )
    assert episode.error is None
    first, second = episode.turns
    assert second.parent is first
    assert [m["content"].isdecimal() for m in second.messages if m["role"] == "tool"] == [True]


@pytest.fixture(scope="module")
def clerk(tmp_path_factory):
    """SmolLM2, after it has been shown the form of a call."""
    support.python_with("frameworks")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(AGENTS)
        warm_start = runpy.run_path(AGENTS / "train.py")["warm_start"]()
    return cg.train(warm_start, recompute=False, out=tmp_path_factory.mktemp("warm")).out


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_framework_on_the_real_model_passes_the_guard(framework, clerk, tmp_path):
    rollout = {"use": "program", "run": command(framework), "failure": 0, "at_once": 2}
    rollout["readable"] = [str(AGENTS)]
    settings = {"data": [{"prompt": "What is the price of tea?"}], "rollout": rollout, "steps": 1}
    settings |= {"tasks_per_step": 1, "group_size": 2, "sampling.max_tokens": 16, "eval.every": 0}
    settings |= {"model": clerk, "sampling.temperature": 0.5}
    # With a gradient for every episode, so that the guard sees each turn.
    settings |= {"advantage": lambda groups: [cg.Example.of(e, 1) for e in groups[0].episodes]}
    result = cg.train(
        settings, reward=lambda task, episode: 1, lora={"rank": 2}, out=tmp_path / "run"
    )
    (line,) = support.training_lines(result.out)
    print(framework, line["episodes/turns"], line["logprob_gap/max"])
    assert (line["episodes/scored"], line.get("ended/failed")) == (2, None)
    assert line["episodes/turns"] > 1
    assert line["logprob_gap/max"] < 1e-3
