"""What can be checked of a server that is not started: its own types, our flags, the refusals."""

import asyncio
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import support
import torch
from safetensors.torch import save_file

import callgrove as cg
from callgrove.cluster.role import Role
from callgrove.cluster.servers.commands import command_line
from callgrove.cluster.servers.server import Sampled
from callgrove.cluster.servers.sglang import SglangServer
from callgrove.cluster.servers.vllm import VllmServer
from callgrove.cluster.transfer import buckets
from callgrove.cluster.transfer.links import Link
from callgrove.models.loading import ModelSpec
from callgrove.protocols import Request
from callgrove.records import Constraint

SPANS = [{"version": "1", "start": 0, "end": 1}]
REPLIES = {
    "/version": {"version": "1"},
    "/server_info": {"version": "1", "max_req_len": 9, "max_req_input_len": 3},
    "/v1/models": {"data": [{"max_model_len": 9}]},
    "/model_info": {"weight_version": "1"},
    "/weight_info": {"weight_version": "1"},
    "/generate": {
        "meta_info": {"output_token_logprobs": [[-1, 7, None]], "weight_versions": SPANS}
    },
    "/inference/v1/generate": {"choices": [{"token_ids": [7], "logprobs": None}]},
}


class Recorder:
    """Notes each request, with no server behind it."""

    def __init__(self):
        self.entries = []

    def note(self, method, route, body, query):
        entry = {"method": method, "route": route, "body": body or {}, "query": query}
        self.entries.append(entry | {"reply": REPLIES.get(route, {})})
        return REPLIES.get(route)

    def get(self, route, **query):
        return self.note("GET", route, None, query)

    def post(self, route, body=None, **query):
        return self.note("POST", route, body, query)

    async def ask(self, route, body):
        return self.post(route, body)


def flags(engine, args="", link=None, shared=False, **settings):
    config = cg.Config(
        device="cuda", sampler={"engine": engine, "tensor": 2, "args": args}, **settings
    )
    return command_line(ModelSpec(config), Role(Path(), True, shared, link), 30000)[4:]


def checked_by_the_server(kind, link, commands, folder, patch):
    """What its own Python says of each request that we can make, and of these commands."""
    python = support.python_with(kind.name)
    patch.setattr(buckets, "BUCKET_BYTES", 256)
    # One fills a bucket, one is larger, and some have sizes that would misalign the next.
    sizes = [(8, 4), (16,), (3,), (8, 8), (100, 3), (5,), (2, 4), (1,)]
    dtypes = [torch.bfloat16, torch.float32] * 4
    weights = {f"w{n}": torch.randn(size, dtype=dtypes[n]) for n, size in enumerate(sizes)}
    grouped = list(buckets.in_buckets(weights.items()))
    manifest = list(map(buckets.contents_of, grouped))
    save_file(weights, folder / "weights.safetensors")
    packed = {str(n): buckets.packed(bucket) for n, bucket in enumerate(grouped)}
    save_file(packed, folder / "buckets.safetensors")

    ours = type("Recorded", (Recorder, kind), {})()
    ours.entries += [{"flags": words} for words in commands]
    asyncio.run(ours.sample(Request((1, 2), 4, 0.7, 3, frozenset({5})), "adapter"))
    asyncio.run(ours.sample(Request((1, 2), 4, 0.0, 3, top_p=0.9, top_k=5), None))
    asyncio.run(ours.sample(Request((1, 2), 4, 1.0, 3, constraint=Constraint('start: "a"')), None))
    for call in ("server_version", "lengths", "weight_version", "pause", "resume", "sleep", "wake"):
        getattr(ours, call)()
    ours.load_folder("folder", "1")
    link = Link(link, 3, buckets.buffer_bytes_for(manifest), "127.0.0.1", 1234, bytes(128))
    ours.join(link)
    ours.take_buckets(link, manifest, "1")
    ours.load_adapter("adapter", folder)
    ours.unload_adapter("adapter")

    support.write_lines(folder / "exchanges.jsonl", ours.entries)
    script = support.ROOT / "tests" / f"check_{kind.name}_types.py"
    return json.loads(subprocess.check_output([python, script, folder]).splitlines()[-1])


def test_every_request_and_flag_fits_sglangs_own_types(tmp_path, monkeypatch):
    commands = [flags("sglang", shared=True, precision="bf16", lora={"rank": 8})]
    found = checked_by_the_server(SglangServer, "nccl", commands, tmp_path, monkeypatch)
    assert len(found["routes"]) == 14


def test_every_request_and_flag_fits_vllms_own_types(tmp_path, monkeypatch):
    commands = [
        flags("vllm", link="vllm"),
        flags("vllm", link="memory", shared=True),
        flags("vllm", "--max_model_len=8K", lora={"rank": 8}),
    ]
    found = checked_by_the_server(VllmServer, "vllm", commands, tmp_path, monkeypatch)
    assert found["lengths"] == [-1, -1, 8192]
    assert len(found["routes"]) == 17


@pytest.mark.parametrize(
    ("engine", "args", "ours"),
    [
        ("vllm", "--max-model-len 8192", "--max-model-len"),
        ("vllm", "--enforce-eager --max_model_len=-1", "--max-model-len"),
        ("vllm", "--no-language-model-only", "--language-model-only"),
        ("vllm", "-tp 2", "--tensor-parallel-size"),
        ("sglang", "--mem-fraction-static 0.3", "--mem-fraction-static"),
    ],
)
def test_the_users_flag_takes_the_place_of_ours(engine, args, ours):
    plain, words, given = flags(engine), flags(engine, args), args.split()
    assert ours in plain
    assert words[-len(given) :] == given
    gone = {ours, "--skip-tokenizer-init"} if ours == "--language-model-only" else {ours}
    assert {w for w in plain if w.startswith("--")} - set(words[: -len(given)]) == gone


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ("--port 9", "a port of its own"),
        ("-tp=4", "sampler.tensor sets that"),
        ("--logprobs-mode raw_logprobs", "after temperature"),
        ("--weight-transfer-config.backend ipc", "sampler.transfer sets that"),
    ],
)
def test_a_flag_that_would_break_the_run_is_refused(args, cause):
    with pytest.raises(cg.InputError, match=cause):
        flags("vllm", args, link="vllm")


@pytest.mark.parametrize(("args", "is_asked"), [("", True), ("--no-enable-prefix-caching", False)])
def test_vllm_is_asked_for_its_routed_experts_where_it_can_give_them(args, is_asked):
    config = cg.Config(device="cuda", sampler={"engine": "vllm", "args": args})
    words = command_line(ModelSpec(config), Role(Path(), True, False, None, replayed=True), 30000)
    assert ("--enable-return-routed-experts" in words) == is_asked
    assert "--enable-return-routed-experts" not in flags("vllm")


def test_a_server_that_is_too_old_is_refused():
    with pytest.raises(cg.InputError, match=r"vllm 0\.10\.2\+cpu, and callgrove needs 0\.35"):
        VllmServer._check_version(VllmServer, "0.10.2+cpu")


def test_a_python_without_the_server_gets_the_install_command(tmp_path):
    role = Role(tmp_path, training=False, colocated=False, link=None)
    config = cg.Config(sampler={"engine": "vllm", "python": tmp_path / "python"})
    with pytest.raises(cg.InputError, match="uv pip install -p ~/vllm vllm"):
        VllmServer(None, ModelSpec(config), role, 0)


@pytest.mark.parametrize("kind", [VllmServer, SglangServer])
def test_a_server_has_its_tokenizer_only_if_it_is_to_enforce_grammars(kind):
    assert "--skip-tokenizer-init" in flags(kind.name)
    assert "--skip-tokenizer-init" not in flags(kind.name, kind.grammar_flags)


def test_a_constrained_reply_that_a_server_ends_early_is_begun_again():
    prompts, replies = [], [[7], [8, 9, 5]]

    async def once(request):
        prompts.append(request.prompt_ids)
        ids = replies.pop(0)
        return Sampled(ids, [-1.0] * len(ids), ()), [0] * len(ids)

    server = object.__new__(VllmServer)
    vars(server).update(_once=once, _max_prompt=9, _max_total=10, _takes_grammars=True)
    request = Request((1, 2), 4, 1.0, 0, frozenset({5}), constraint=Constraint("start: /.*/"))
    assert asyncio.run(server.generate(request)).ids == (8, 9, 5)
    assert prompts == [(1, 2)] * 2
    with pytest.raises(cg.InputError, match="a prefill cannot go with"):
        asyncio.run(server.generate(replace(request, constraint=Constraint("start: /.*/", 1))))
