"""Exports in the real llama.cpp and Ollama, where those are on the PATH."""

import json
import os
import random
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import families
import httpx2
import pytest
import sentencepiece
import support
import torch
import transformers
from conftest import save_with_traps
from exported import llama_server
from processes import wait_until

import callgrove as cg
from callgrove.chat.customising import customise
from callgrove.chat.messages import as_call, as_message, assistant_message
from callgrove.config import Chat
from callgrove.models.chats import load_chat
from callgrove.models.metadata import load_tokenizer
from callgrove.tools.exporting.ollama import modelfile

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


GRANITE = {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE |= {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 96}
SCALES = {"embedding_multiplier": 3.0, "attention_multiplier": 0.05}
SCALES |= {"residual_multiplier": 0.4, "logits_scaling": 2.0}
FAMILIES = families.FAMILIES | {
    "granite3": families.Family("granite", "qwen2_5", shape=SCALES),
    "granite4": families.Family("granitemoehybrid", "qwen2_5", shape=GRANITE | SCALES),
}
INDENTED = "def f(x):\n    if x:\n        return  [1,   2]\n\t\tdone \n"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on the PATH")


def exported(name, folder, monkeypatch, dtype="f16", *, taught=False):
    rope = {"rope_parameters": LLAMA_3} if name.startswith("llama3") else {}
    family = FAMILIES[name]
    shape = family.shape | SHAPE | rope | ({"hidden_size": 32} if family.vocabulary else {})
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
        ("granite4", "fp32"),
        pytest.param("qwen2.5", "q4_k_m", marks=pytest.mark.slow),
        *(
            pytest.param(n, "f16", marks=pytest.mark.slow)
            for n in ("llama3.1", "mistral-v0.3", "mistral-nemo", "granite3")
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
        most = {"fp32": 0.01, "f16": 0.02, "q8_0": 0.15, "q4_k_m": 1.0}[dtype]
        assert entry["logprob"] == pytest.approx(expected[entry["id"]].item(), abs=most)


@needs("llama-server")
def test_mistrals_spaces_are_split_as_its_own_tokenizer_splits_them(tmp_path, monkeypatch):
    source, file = exported("mistral-v0.3", tmp_path, monkeypatch)
    own = sentencepiece.SentencePieceProcessor(
        str(families.vocabulary_file(FAMILIES["mistral-v0.3"]))
    )
    draw, parts = random.Random(0), [*" " * 8, *'\n\t{}"=-é梦🙂', "the", "ing", "return", "12"]
    texts = [INDENTED, *(f"a{' ' * count}b\n{' ' * count}1" for count in range(70))]
    texts += ["a" + "".join(draw.choices(parts, k=40)) for _ in range(100)]
    trained = load_tokenizer(source)
    with llama_server(file) as client:
        for text in texts:
            # Mistral's begins a text with a space, which the template writes for the others.
            served = client.post("/tokenize", json={"content": f" {text}"}).json()["tokens"]
            assert served == own.encode(text), text
            assert served == trained.encode(text, add_special_tokens=False), text


@needs("llama-server")
def test_each_of_a_models_named_templates_is_used_where_training_used_it(tmp_path):
    """As Hermes has them: the one for tools cannot be rendered without any."""
    families.build("qwen2.5", source := tmp_path / "source")
    tokenizer = load_tokenizer(str(source))
    for_tools = "{% for tool in tools %}{% endfor %}" + tokenizer.chat_template
    tokenizer.chat_template = {"default": support.CHATML, "tool_use": for_tools}
    tokenizer.save_pretrained(source)
    template = load_chat(cg.Config(model=source))[0]
    for out in ("folder", "m.gguf"):
        written = support.document("export", source, "--out", tmp_path / out)
        assert written["prompts"] == {"checked": 2, "same": 2}
    with llama_server(tmp_path / "m.gguf") as client:
        for messages, tools in ((TALK, [TOOL]), (TALK[1:2], [])):
            shown = client.post("/apply-template", json={"messages": messages, "tools": tools})
            ours = template.render(list(map(as_message, messages)), tools)
            assert shown.json()["prompt"] == ours.text


@pytest.mark.parametrize("first", ["attention", "mamba"])
def test_granite_keeps_the_layer_types_that_llama_cpps_converter_matches(tmp_path, first):
    tokenizer, layers = support.tokenizer(), [first, "attention"]
    shape = GRANITE | {"layer_types": layers, "mamba_n_heads": 4, "mamba_d_state": 4}
    shape |= {"mamba_chunk_size": 16, "vocab_size": len(tokenizer)}
    support.network("granitemoehybrid", **shape).save_pretrained(source := tmp_path / "source")
    tokenizer.save_pretrained(source)
    support.document("export", source, "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["layer_types"] == layers
    direct = support.callgrove("export", source, "--out", tmp_path / "m.gguf")
    assert direct.exit_code == (2 if first == "mamba" else 0)


@pytest.mark.slow
@needs("llama-server")
def test_the_real_granite_reads_predicts_and_calls_in_llama_cpp(tmp_path):
    name = "ibm-granite/granite-4.0-350m"
    try:
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    template, asked = load_chat(cg.Config(model=name))[0], support.ask("Oslo's weather for 3 days?")
    talk = [*TALK, assistant_message(INDENTED), *support.ask("Danke, 1234567 Mal! 梦🙂")]
    ids = template.render(list(map(as_message, talk)), [TOOL]).ids
    expected = network(torch.tensor([ids]), logits_to_keep=1).logits[0, -1].log_softmax(-1)
    del network
    support.document("export", name, "--dtype", "f16", "--out", tmp_path / "m.gguf")
    with llama_server(tmp_path / "m.gguf") as client:
        text = client.post("/apply-template", json={"messages": talk, "tools": [TOOL]}).json()
        read = client.post("/tokenize", json={"content": text["prompt"], "add_special": True})
        body = {"prompt": ids, "n_predict": 1, "n_probs": 5, "grammar": 'root ::= "a"'}
        (first,) = client.post("/completion", json=body).json()["completion_probabilities"]
        body = {"messages": asked, "tools": [TOOL], "temperature": 0, "max_tokens": 60}
        (choice,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert tuple(read.json()["tokens"]) == ids
    for entry in first["top_logprobs"]:
        assert entry["logprob"] == pytest.approx(expected[entry["id"]].item(), abs=0.05)
    assert list(map(as_call, choice["message"]["tool_calls"])) == [CALL]


@needs("llama-server")
def test_llama_cpp_samples_from_the_trained_distribution(settings, tmp_path):
    run = cg.train(settings, steps=1, **{"sampling.temperature": 1.25}).out
    support.document("export", run, "--out", tmp_path / "m.gguf")
    body = {"prompt": [40, 41, 42], "n_predict": 1, "n_probs": 200}

    def first_token(client, **more):
        """No probabilities come with a draw that is only a part of a character."""
        asked = (body | more | {"seed": seed} for seed in range(50))
        answers = (client.post("/completion", json=one).json() for one in asked)
        return next(filter(None, (one.get("completion_probabilities") for one in answers)))[0]

    with llama_server(tmp_path / "m.gguf") as client:
        raw, drawn = first_token(client), first_token(client, post_sampling_probs=True)
    logprobs = [one["logprob"] for one in raw["top_logprobs"]]
    probs = torch.tensor([one["prob"] for one in drawn["top_probs"]])
    assert len(probs) == 200
    assert torch.allclose(probs / probs.sum(), (torch.tensor(logprobs) / 1.25).softmax(0), 0.01)


@pytest.mark.parametrize("name", ["no-tools", "qwen2.5", "mistral-v0.3", "llama3.1"])
def test_a_modelfile_has_tools_and_none_of_the_probes_that_it_was_made_from(tmp_path, name):
    families.build(name, tmp_path)
    template = load_chat(cg.Config(model=tmp_path))[0]
    text = modelfile(template, "m.gguf", has_bos=False, temperature=1.0, context=2048)
    assert ".ToolCalls" in text
    assert "QQ" not in text


@contextmanager
def ollama(home, file):
    """Gives the function that asks it."""
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": "127.0.0.1:11434", "OLLAMA_NO_CLOUD": "1"}

    def is_up():
        return not subprocess.run(["ollama", "list"], env=env, capture_output=True).returncode

    def ask(options=None, **body):
        url = "http://127.0.0.1:11434/api/chat"
        body |= {"model": "m", "stream": False, "options": {"num_thread": 1, **(options or {})}}
        return httpx2.post(url, json=body, timeout=60).json()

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


@needs("ollama")
def test_ollama_cuts_neither_a_long_prompt_nor_the_vocabulary(tmp_path):
    support.need_no_route_out()
    base = save_with_traps(tmp_path / "base", max_position_embeddings=8192, initializer_range=0.01)
    support.document("export", base, "--format", "gguf", "--out", tmp_path / "out")
    with ollama(tmp_path, tmp_path / "out/model.gguf") as ask:
        long = ask(messages=support.ask("7" * 6000), options={"num_predict": 1})
        draws = [{"num_predict": 1, "seed": seed} for seed in range(120)]
        replies = [ask(messages=support.ask("hello"), options=options) for options in draws]
    assert long["prompt_eval_count"] > 6000
    # The model is nearly uniform, and Ollama's own default keeps 40 tokens.
    assert len({reply["message"]["content"] for reply in replies}) > 40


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
