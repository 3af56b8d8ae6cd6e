"""Exports in the real llama.cpp and Ollama, where those are on the PATH."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import families
import httpx2
import pytest
import support
import torch
import transformers
from exported import llama_server
from processes import wait_until

import callgrove as cg
from callgrove.chat.customising import customise
from callgrove.chat.messages import as_message, assistant_message
from callgrove.config import Chat
from callgrove.exporting.ollama import modelfile
from callgrove.models.loading import load_chat
from callgrove.models.pretrained import load_tokenizer

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 1000.0}
SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}
TOOL = support.tool("weather", "Looks it up.", city="string", days="integer")
CALL = cg.ToolCall("weather", {"city": "Oslo", "days": 3}, "abcdefgh1")
TALK = [
    {"role": "system", "content": "Be brief."},
    *support.ask("Weather in Oslo, für 123 days?"),
    assistant_message("", [CALL]),
    {"role": "tool", "content": "rain", "tool_call_id": CALL.id},
]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")


def exported(name, folder, monkeypatch, dtype="f16", *, taught=False):
    rope = {"rope_parameters": LLAMA_3} if name.startswith("llama3") else {}
    family = families.FAMILIES[name]
    shape = SHAPE | rope | ({"hidden_size": 32} if family.vocabulary else {})
    shape |= {"initializer_range": 0.01} if taught else {}  # Less swayed by its prompt.
    monkeypatch.setitem(families.FAMILIES, name, type(family)(**vars(family) | {"shape": shape}))
    (source := folder / "source").mkdir()
    families.build(name, source)
    customise(tokenizer := load_tokenizer(str(source)), Chat(options=family.options))
    if family.options:
        tokenizer.save_pretrained(source)
    if taught:  # To make the one call, however a server spaces the tools.
        spelled = ('"it":"up",' * n for n in range(8))
        tools = [support.tool("weather", text, city="string", days="integer") for text in spelled]
        rows = [{"messages": TALK[1:3], "tools": [tool]} for tool in (TOOL, *tools)]
        sizes = {
            "steps": 90,
            "tasks_per_step": 2,
            "eval.every": 0,
            "optim.lr": 4e-3 if family.vocabulary else 1e-3,
        }
        source = cg.train(algorithm="sft", model=source, data=rows, out=folder / "run", **sizes).out
    words = "--format", "gguf", "--dtype", dtype, "--out", folder / "out"
    return str(source), Path(support.document("export", source, *words)["path"])


@needs("llama-server")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("no-tools", "q8_0"),
        ("qwen3-no-thinking", "f16"),
        pytest.param("qwen2.5", "q4_k_m", marks=pytest.mark.slow),
        *(
            pytest.param(n, "f16", marks=pytest.mark.slow)
            for n in ("llama3.1", "mistral-v0.3", "mistral-nemo")
        ),
    ],
)
def test_llama_cpp_reads_and_predicts_as_training_did(tmp_path, monkeypatch, name, dtype):
    source, file = exported(name, tmp_path, monkeypatch, dtype)
    template = load_chat(cg.Config(model=source))[0]
    ids = template.render(list(map(as_message, TALK)), [TOOL]).ids
    network = transformers.AutoModelForCausalLM.from_pretrained(source)
    expected = network(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    with llama_server(file) as client:
        text = client.post("/apply-template", json={"messages": TALK, "tools": [TOOL]}).json()
        read = client.post("/tokenize", json={"content": text["prompt"], "add_special": True})
        body = {"prompt": ids, "n_predict": 1, "n_probs": 5, "grammar": 'root ::= "a"'}
        (first,) = client.post("/completion", json=body).json()["completion_probabilities"]
    if not name.startswith("llama3"):  # Its template has the date, which llama.cpp fills in.
        assert tuple(read.json()["tokens"]) == ids
    for entry in first["top_logprobs"]:
        most = {"f16": 0.02, "q8_0": 0.15, "q4_k_m": 1.0}[dtype]
        assert entry["logprob"] == pytest.approx(expected[entry["id"]].item(), abs=most)


@pytest.mark.parametrize("name", ["no-tools", "qwen2.5", "mistral-v0.3", "llama3.1"])
def test_a_modelfile_has_tools_and_none_of_the_probes_that_it_was_made_from(tmp_path, name):
    families.build(name, tmp_path)
    text = modelfile(load_chat(cg.Config(model=tmp_path))[0], "m.gguf", has_bos=False)
    assert ".ToolCalls" in text
    assert "QQ" not in text


@contextmanager
def ollama(home, file):
    """Gives the function that asks it."""
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": "127.0.0.1:11434", "OLLAMA_NO_CLOUD": "1"}

    def is_up():
        return not subprocess.run(["ollama", "list"], env=env, capture_output=True).returncode

    def ask(**body):
        url = "http://127.0.0.1:11434/api/chat"
        return httpx2.post(url, json={"model": "m", "stream": False, **body}, timeout=60).json()

    with subprocess.Popen(["ollama", "serve"], env=env, stderr=subprocess.DEVNULL) as server:
        try:
            wait_until(is_up)
            subprocess.run(["ollama", "create", "m"], env=env, cwd=file.parent, check=True)
            yield ask
        finally:
            server.terminate()


@needs("ollama")
@pytest.mark.parametrize("name", ["no-tools", "qwen2.5", "mistral-v0.3", "llama3.1"])
def test_ollama_shows_the_prompt_that_training_did(tmp_path, monkeypatch, name):
    support.need_no_route_out()
    source, file = exported(name, tmp_path, monkeypatch)
    template = load_chat(cg.Config(model=source))[0]
    plain = [*TALK[1:2], assistant_message("Wet."), *support.ask("Thanks")]
    with ollama(tmp_path, file) as ask:
        for messages, tools in ((TALK, [TOOL]), (TALK[1:2], [TOOL]), (plain, [])):
            answer = ask(messages=messages, tools=tools, _debug_render_only=True)
            shown = answer["_debug_info"]["rendered_template"]
            ours = template.render(list(map(as_message, messages)), tools).text
            # Ollama writes JSON without spaces, and in its own order.
            letters = [sorted("".join(text.split())) for text in (shown, ours.removeprefix("<s>"))]
            assert letters[0] == letters[1]
            assert shown == ours or name != "no-tools"


@pytest.mark.slow
@needs("llama-server")
@pytest.mark.parametrize("name", ["qwen2.5", "mistral-v0.3"])
def test_a_learned_call_is_a_tool_call_where_it_is_served(tmp_path, monkeypatch, name):
    _, file = exported(name, tmp_path, monkeypatch, taught=True)
    body = {"messages": TALK[1:2], "tools": [TOOL]}
    with llama_server(file) as client:
        greedy = {"temperature": 0, "max_tokens": 100}
        (choice,) = client.post("/v1/chat/completions", json=body | greedy).json()["choices"]
    (call,) = (one["function"] for one in choice["message"]["tool_calls"])
    assert cg.ToolCall(call["name"], json.loads(call["arguments"])) == CALL
    if shutil.which("ollama"):
        support.need_no_route_out()
        with ollama(tmp_path, file) as ask:
            message = ask(**body, options={"temperature": 0, "num_predict": 100})["message"]
        (call,) = (one["function"] for one in message["tool_calls"])
        assert cg.ToolCall(call["name"], call["arguments"]) == CALL
