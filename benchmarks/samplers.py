"""The built-in sampler alone, beside transformers' two and llama.cpp, in fp32 on the CPU.

    python benchmarks/samplers.py --workload bfcl

llama.cpp is left out unless its programs are on the PATH. The method is in docs/performance.md.
"""

import argparse
import asyncio
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import torch
import transformers
from arithmetic import timed
from exported import llama_server
from jobs import SAMPLES
from torch.nn.utils.rnn import pad_sequence
from workloads import WORKLOADS

from callgrove import Config
from callgrove.engine.sampling.sampler import BuiltinSampler
from callgrove.models.chats import load_chat
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Request
from callgrove.tools.exporting.export import Export, export

Prompts = list[tuple[int, ...]]
Sampler = Callable[[Prompts, int], list[int]]
"""Takes `SAMPLES` replies of one length to each prompt, with a cold cache; gives their lengths."""
CONFIG = Config(device="cpu", precision="fp32")


def builtin() -> Sampler:
    model = load_model(ModelSpec(CONFIG), trainable=True)

    async def sample(prompts: Prompts, length: int) -> list[int]:
        sampler = BuiltinSampler(model, 16384)
        requests = [Request(ids, length, 1.0, seed) for seed, ids in enumerate(prompts * SAMPLES)]
        return [len(one.ids) for one in await asyncio.gather(*map(sampler.generate, requests))]

    return lambda prompts, length: asyncio.run(sample(prompts, length))


def of_transformers() -> dict[str, Sampler]:
    network = transformers.AutoModelForCausalLM.from_pretrained(CONFIG.model, dtype=torch.float32)

    def settings(length: int) -> transformers.GenerationConfig:
        plain = {"do_sample": True, "top_k": 0, "pad_token_id": 0, "eos_token_id": -1}
        return transformers.GenerationConfig(max_new_tokens=length, **plain)

    def generate(prompts: Prompts, length: int) -> list[int]:
        rows = list(map(torch.tensor, prompts * SAMPLES))
        ids = pad_sequence(rows, batch_first=True, padding_side="left")
        replies = network.generate(ids, settings(length), attention_mask=ids != 0)
        return [len(reply) for reply in replies[:, ids.shape[1] :]]

    def continuous(prompts: Prompts, length: int) -> list[int]:
        memory = transformers.ContinuousBatchingConfig(max_memory_percent=0.1)
        found = network.generate_batch(list(map(list, prompts * SAMPLES)), settings(length), memory)
        return [len(reply.generated_tokens) for reply in found.values()]

    return {"generate": generate, "continuous_batching": continuous}


@contextmanager
def of_llama_cpp(slots: int) -> Iterator[Sampler]:
    """Its `n_cmpl` computes a prompt once for all of its samples."""
    options = f"--parallel {slots} --kv-unified --ctx-size 8192 --cache-ram 0 -ctk f32 -ctv f32"
    with tempfile.TemporaryDirectory() as scratch:
        half, whole = Path(scratch, "f16.gguf"), Path(scratch, "f32.gguf")
        export(CONFIG.model, Export("gguf", half, "f16"))
        subprocess.run(["llama-quantize", half, whole, "F32"], check=True, capture_output=True)
        with llama_server(whole, options) as client, ThreadPoolExecutor(slots) as threads:

            def group(ids: tuple[int, ...], length: int) -> list[int]:
                body = {"prompt": ids, "n_predict": length, "n_cmpl": SAMPLES, "ignore_eos": True}
                body |= {"samplers": ["temperature"], "temperature": 1.0, "cache_prompt": False}
                replies = client.post("/completion", json=body, timeout=600).raise_for_status()
                return [reply["tokens_predicted"] for reply in replies.json()]

            def sample(prompts: Prompts, length: int) -> list[int]:
                groups = threads.map(group, prompts, [length] * len(prompts))
                return [one for own in groups for one in own]

            yield sample


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workload", choices=("toolbox", "bfcl", "long"), default="bfcl")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    workload, (template, _) = WORKLOADS[args.workload], load_chat(CONFIG)
    prompts = [template.render(task.messages, task.tools).ids for task in workload.tasks(template)]
    replies = len(prompts) * SAMPLES
    with ExitStack() as stack:
        samplers = {"callgrove": builtin(), **of_transformers()}
        if shutil.which("llama-server"):
            samplers["llama.cpp"] = stack.enter_context(of_llama_cpp(replies))
        times: dict[str, list[float]] = {name: [] for name in samplers}
        for sample in samplers.values():
            sample([prompts[0][-4:]], 2)
        for name, sample in list(samplers.items()) * args.rounds:
            lengths, seconds = timed(sample, prompts, workload.new_tokens)
            assert lengths == [workload.new_tokens] * replies, f"{name} sampled {lengths}"
            times[name].append(seconds)
    print(json.dumps({name: round(median(own), 1) for name, own in times.items()}))


if __name__ == "__main__":
    main()
