"""How memory grows with answers' length at a large vocabulary, with an episode's, and with steps.

    python benchmarks/memory_growth.py vocabulary
    python benchmarks/memory_growth.py length
    python benchmarks/memory_growth.py steps

Each size is one whole RL step, in a process of its own, on a small Llama with random weights.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import torch
import transformers
from learning import EASY_TASK
from trainers import peak_gb

import callgrove as cg

SIZES = {"vocabulary": (256, 1024, 4096), "length": (4000, 8000, 16000, 32000)}
VOCABULARY, SAMPLES, TURN_TOKENS = 150_000, 8, 2000


def save_model(folder: Path, kind: str) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(cg.Config().model)
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY if kind == "vocabulary" else len(tokenizer),
        hidden_size=128 if kind == "vocabulary" else 256,
        intermediate_size=768,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32768,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def step(kind: str, size: int, scratch: Path, tree: bool) -> dict[str, float]:
    rewards = random.Random(0)

    async def answering(task: cg.Task, ctx: cg.Context) -> float:
        await ctx.chat(task.messages, max_tokens=size // SAMPLES)
        return rewards.random()

    async def reading(task: cg.Task, ctx: cg.Context) -> float:
        messages: list = []
        for _ in range(size // TURN_TOKENS):
            messages.append({"role": "user", "content": " page" * TURN_TOKENS})
            messages.append(await ctx.chat(messages, max_tokens=8))
        return 1.0

    many = {"group_size": SAMPLES if kind == "vocabulary" else 1, "tree": tree}
    rows = [{"prompt": "Go on."}]
    settings = {"model": scratch / "model", "data": rows, "out": scratch / f"run-{size}", **many}
    # The same micro-batch at every size would hide a growth with the answers, so it has no limit.
    settings |= {"micro_batch_tokens": 10**6, "eval.every": 0, "precision": "fp32", "device": "cpu"}
    with cg.Run(settings) as run:
        (group,) = run.collect(answering if kind == "vocabulary" else reading, run.tasks)
        examples = [cg.Example.of(episode, episode.reward.value) for episode in group.episodes]
        metrics, peak = run.update(examples), peak_gb()
    assert metrics["grad_norm"] > 0
    last = group.episodes[0].turns[-1]
    return {
        "answer_tokens": sum(example.tokens for example in examples),
        "episode_tokens": len(last.prompt_ids) + len(last.sampled_ids),
        "peak_gb": round(peak, 3),
        "logprob_gap": metrics["logprob_gap/mean"],
    }


def many_steps(scratch: Path) -> None:
    """Of the easy task, with random rewards, so that every episode is trained on."""
    rewards, resident = random.Random(0), []
    settings = {"model": scratch / "model", "out": scratch / "run", "steps": 200, "eval.every": 0}
    settings = EASY_TASK | settings
    with cg.Run(settings | {"reward": lambda task, episode: rewards.random()}) as run:
        for groups in run.rollouts():
            run.update(run.advantages(groups))
            resident.append(psutil.Process().memory_info().rss / 1e9)
    print(json.dumps({at + 25: round(max(resident[at : at + 25]), 3) for at in range(0, 200, 25)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kind", choices=[*SIZES, "steps"])
    parser.add_argument("--flat", action="store_true", help="with tree=false")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        return print(
            json.dumps(step(args.kind, int(args.one[0]), Path(args.one[1]), not args.flat))
        )
    with tempfile.TemporaryDirectory() as scratch:
        save_model(Path(scratch, "model"), args.kind)
        if args.kind == "steps":
            return many_steps(Path(scratch))
        for size in SIZES[args.kind]:
            subprocess.run([sys.executable, *sys.argv, "--one", str(size), scratch], check=True)


if __name__ == "__main__":
    main()
