"""The real Claude Code, Codex, Gemini CLI, OpenCode and mini-swe-agent. See `make test-agents`."""

import json
import shutil

import pytest
import support
import transformers

import callgrove as cg
from callgrove.engine.sampling import sampler
from callgrove.envs.programs.ready_made import AGENTS

SHELLS = {
    "claude_code": ("Bash", "command"),
    "codex": ("exec_command", "cmd"),
    "gemini_cli": ("run_shell_command", "command"),
    "opencode": ("bash", "command"),
    "mini_swe_agent": ("bash", "command"),
}
TASK = {"prompt": "Write a.txt in capitals to b.txt.", "files": {"a.txt": "quiet words\n"}}


def call(name, **arguments):
    # With other spacing than the template's, so that each turn branches off the one before.
    text = json.dumps({"name": name, "arguments": arguments}, separators=(" , ", " : "))
    return f"<tool_call>\n{text}\n</tool_call>"


def script(agent, *, is_right):
    tool, key = SHELLS[agent]
    commands = ["cat a.txt", f"{'tr a-z A-Z' if is_right else 'cat'} <a.txt >b.txt", "cat b.txt"]
    calls = [call(tool, **{key: command}) for command in commands]
    if agent == "mini_swe_agent":
        return [*calls, call(tool, command="echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]
    return [f"I will look.\n{calls[0]}", *calls[1:], "Done."]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tiny random weights, with granite-4.0's tokenizer and chat template."""
    support.need_no_route_out()
    folder = tmp_path_factory.mktemp("model")
    tokenizer = transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2**15}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    support.network("llama", **sizes, **heads).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder), tokenizer


def follow(monkeypatch, tokenizer, scripts):
    """The sampler takes the script's tokens, and gives the model's own log-probability of each."""
    remaining, waiting = {}, {}

    def choose(logits, rows, requests, draws):
        for request in requests:
            if request not in remaining:
                turn = tokenizer.decode(request.prompt_ids).count("<|start_of_role|>assistant") - 1
                prompt = tokenizer.decode(request.prompt_ids[-2000:])
                # The episodes part at the second turn, and each then keeps to its own script.
                number = waiting.setdefault(turn, [0, 1]).pop() if turn == 1 else "tr a-z" in prompt
                ids = tokenizer.encode(scripts[number][turn], add_special_tokens=False)
                remaining[request] = iter([*ids, tokenizer.eos_token_id])
        tokens = [next(remaining[request]) for request in requests]
        return list(zip(tokens, logits.log_softmax(-1)[rows, tokens].tolist(), strict=True))

    monkeypatch.setattr(sampler, "choose", choose)


def train(model, monkeypatch, out, scripts, **rollout):
    follow(monkeypatch, model[1], scripts)
    settings = {"model": model[0], "data": [TASK], "algorithm": "grpo", "precision": "fp32"}
    settings |= {"steps": 1, "tasks_per_step": 1, "group_size": 2, "eval.every": 0}
    rollout |= {"check": "grep -q QUIET b.txt"}
    (line,) = support.training_lines(cg.train(settings, rollout=rollout, out=out).out)
    assert (line["episodes/scored"], line["reward/mean"]) == (2, 0.5)
    assert line["logprob_gap/max"] < 1e-3 < line["grad_norm"]
    return line


def need(agent):
    if not shutil.which(program := AGENTS[agent].command.split()[0]):
        pytest.skip(f"{program} is not on the PATH")


@pytest.mark.parametrize("agent", AGENTS)
def test_it_makes_three_calls_and_the_step_passes_the_guard(
    agent, model, monkeypatch, tmp_path, caplog
):
    need(agent)
    scripts = [script(agent, is_right=one) for one in (False, True)]
    line = train(model, monkeypatch, tmp_path / "run", scripts, use=agent)
    flat, computed = line["tokens/flat"], line["tokens/computed"]
    print(agent, {"flat": flat, "computed": computed, "gap": line["logprob_gap/max"]})
    assert line["episodes/turns"] == 4
    assert "refused" not in caplog.text
    assert computed < 0.2 * flat


def test_codex_writes_code_for_a_custom_tool_under_its_own_models_name(
    model, monkeypatch, tmp_path
):
    need("codex")
    scripts = [
        [
            call("clock__sleep", duration_ms=1),
            call("exec", input=f"text(await tools.exec_command({{cmd: '{how} <a.txt >b.txt'}}))"),
            "Done.",
        ]
        for how in ("cat", "tr a-z A-Z")
    ]
    command = AGENTS["codex"].command.replace("--model policy ", "")
    train(model, monkeypatch, tmp_path / "run", scripts, use="program", run=command)


def test_an_agent_that_is_not_installed_is_refused_with_the_command_that_installs_it(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(cg.InputError, match="npm install -g @openai/codex"):
        AGENTS["codex"].command_with("codex", "", on_the_host=True)
