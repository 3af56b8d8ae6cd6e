import json

import openai
import pytest
import support
from web import api

RULES = {"Shout.": str.upper, "Shout short words.": lambda t: t.upper() if len(t) < 7 else t}


@pytest.fixture
def words(tmp_path):
    rows = [{"prompt": f"word {n}", "answer": f"WORD {n}"} for n in range(80)]
    data = support.write_lines(tmp_path / "words.jsonl", rows)
    return [f"data.train={data}", "data.system=Repeat.", "data.held_out=30", "reward=exact"]


def agent(prompt, system, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    client.responses.create(model="gpt", instructions=system, input=prompt)


@pytest.mark.parametrize("more", [[], ["rollout=agent", f"rollout.function={__file__}:agent"]])
def test_prompts_are_proposed_from_failures_and_chosen_without_the_held_out_tasks(
    words, tmp_path, more
):
    log = []

    def model(body, headers):
        *system, asked = (message["content"] for message in body["messages"])
        log.append((body["model"], *system, asked))
        if body["model"] == "writer":  # It takes two rounds.
            better = "Shout." if "short words" in asked else "Shout short words."
            return f"<prompt>{better if len(log) % 3 else 'Whisper.'}</prompt>"
        return RULES.get(system[0], str)(asked)

    with api(model) as url:
        options = ["--url", url, "--proposer=writer", "--validation=20", "--proposals=4"]
        found = support.document(
            "prompt", *words, *more, "model=small", f"--out={tmp_path}/best", *options
        )
    assert found["prompt"] == (tmp_path / "best").read_text() == "Shout."
    assert (found["before"]["accuracy"], found["after"]["accuracy"], found["gain"]) == (
        0,
        1,
        [1, 1, 1],
    )
    assert found["tried"]["Repeat."] == 0 < found["tried"]["Shout short words."] < 1
    held_out, validation = ({entry[-1] for entry in part} for part in (log[-30:], log[:20]))
    assert not held_out & {entry[-1] for entry in log[:-60]}
    requests = "".join(entry[-1] for entry in log if entry[0] == "writer")
    assert '"expected": "\\"WORD' in requests
    assert not any(json.dumps(task) in requests for task in held_out | validation)


def test_a_local_model_is_prompted_and_never_changed(words, tiny):
    with api(lambda body, headers: "<prompt>hello</prompt>") as url:
        small = [f"model={tiny}", "sampling.max_tokens=4", "--rounds=1", "--validation=4"]
        found = support.document("prompt", *words, *small, "--proposer=w", "--proposer-url", url)
    assert (found["prompt"], list(found["tried"])) == ("Repeat.", ["Repeat.", "hello"])


def test_the_best_prompt_is_written_into_a_folder_that_does_not_exist_yet(words, tmp_path):
    with api(lambda body, headers: "Hm.") as url:
        options = ["--url", url, "--rounds=1", "--validation=2", f"--out={tmp_path}/new/best"]
        support.document("prompt", *words, "model=m", *options)
    assert (tmp_path / "new" / "best").read_text() == "Repeat."


def test_tools_reach_a_model_behind_an_api(tmp_path):
    call = {"name": "add", "arguments": {"n": 1}}
    rows = [
        {"prompt": f"{n}", "tools": [support.tool("add", n="integer")], "answer": [call]}
        for n in range(20)
    ]

    def model(body, headers):
        made = {"name": body["tools"][0]["function"]["name"], "arguments": '{"n": 1}'}
        return {"content": None, "tool_calls": [{"id": "1", "function": made}]}

    with api(model) as url:
        data = support.write_lines(tmp_path / "calls.jsonl", rows)
        found = support.document("prompt", f"data.train={data}", "model=m", "--url", url)
    assert (found["prompt"], found["after"]["accuracy"]) == ("", 1)


def test_a_prompt_that_never_reaches_the_model_is_not_searched_for(words):
    with api(lambda body, headers: "Hm.") as url:
        deaf = ["rollout=agent", f"rollout.function={__file__}:deaf", "--validation=2"]
        result = support.callgrove("prompt", *words, *deaf, "model=m", "--url", url)
    assert (result.exit_code, "never shows" in result.stderr) == (2, True)


def deaf(prompt, base_url, api_key):
    agent(prompt, "Other.", base_url, api_key)


def test_reasoning_models_are_asked_as_they_allow_and_the_proposer_has_no_limit(words, caplog):
    accepted = []

    def reasoner(body, headers):
        """It refuses one field at a time, in the words of OpenAI's API."""
        for key, cause in (("max_tokens", "parameter"), ("temperature", "value")):
            if key in body:
                error = {"message": f"Unsupported {cause}: '{key}' is not supported.", "param": key}
                return 400, {}, json.dumps({"error": error})
        accepted.append((body["model"], body.get("max_completion_tokens")))
        return "<prompt>Shout.</prompt>"

    with api(reasoner) as url:
        options = ["--url", url, "--proposer=writer", "--rounds=1", "--validation=2"]
        found = support.document("prompt", *words, "model=small", *options)
    assert list(found["tried"]) == ["Repeat.", "Shout."]
    assert set(accepted) == {("small", 25_256), ("writer", None)}
    assert "its own reward" not in caplog.text
