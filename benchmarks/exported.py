"""Held-out accuracy of a finished default run, exported to GGUF and served by llama.cpp.

    python benchmarks/exported.py runs/learning-0 --dtype q8_0

`llama-server` must be on the PATH. It is sent the messages and the tools, so its own rendering of
the exported template and its own tokenizer are part of what is measured.
"""

import argparse
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx2
from learning import paired, read_lines, strict

import callgrove as cg
from callgrove.chat.messages import as_call
from callgrove.chat.parsing import auto
from callgrove.envs import assistant
from callgrove.exporting.export import Export, export

_FOR_CHAT = "--jinja --ctx-size 2048 --parallel 1"


@contextmanager
def llama_server(file: Path, options: str = _FOR_CHAT) -> Iterator[httpx2.Client]:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options += f" --host 127.0.0.1 --port {port} --offline"
    command = ["llama-server", "--model", file, *options.split()]
    with (
        subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            for _ in range(600):
                with suppress(httpx2.TransportError):
                    if server.poll() is not None or client.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield client
        finally:
            server.kill()


def answered(client: httpx2.Client, task: cg.Task) -> dict[str, Any]:
    limit = assistant.SETTINGS["sampling"]["max_tokens"]
    body = {"messages": task.messages, "tools": task.tools, "temperature": 0, "max_tokens": limit}
    answer = client.post("/v1/chat/completions", json=body).raise_for_status().json()
    message = answer["choices"][0]["message"]
    reply = auto(message["content"] or "", task.tools)
    if message.get("tool_calls"):
        reply = cg.Reply("", list(map(as_call, message["tool_calls"])))
    turn = cg.Turn(added_ids=(), sampled_ids=(), reply=reply, tools=tuple(task.tools))
    reward = cg.rewards.calls(task, cg.Episode(task.id, (turn,)), exact_text=True)
    seen = {"prompt_tokens": answer["usage"]["prompt_tokens"], "calls": reply.tool_calls}
    return {"task": task.id, "reward": vars(reward), "parsed": "tool_calls" in message, **seen}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", type=Path)
    parser.add_argument("--dtype", default="q8_0")
    args = parser.parse_args()
    ours = read_lines(max(args.run.glob("episodes/eval-*.jsonl")))
    with tempfile.TemporaryDirectory() as scratch:
        written = export(str(args.run), Export("gguf", Path(scratch, "model.gguf"), args.dtype))
        with llama_server(Path(written["path"])) as client:
            theirs = [answered(client, task) for task in assistant.tasks(held_out=True)]
    turns = [(episode["turns"][0], other) for episode, other in zip(ours, theirs, strict=True)]
    counts = {
        "same_prompt_length": sum(len(t["added_ids"]) == o["prompt_tokens"] for t, o in turns),
        "same_calls": sum(
            list(map(as_call, t["reply"]["tool_calls"])) == o["calls"] for t, o in turns
        ),
        "parsed_by_server": sum(other["parsed"] for other in theirs),
    }
    print(
        json.dumps(
            {"tasks": len(ours), "kl": written["kl"], **counts, **paired(ours, theirs, strict)}
        )
    )


if __name__ == "__main__":
    main()
