"""Are required calls valid every time, does the learner agree, and what do the masks cost?

    python benchmarks/constrained.py DATA/bfcl/BFCL_v4_multiple.json [--model NAME] [--trained]

The model has its real shape, tokenizer and chat template, and random weights unless `--trained`.
Each batch is sampled with `tool_choice="required"`, and then with no constraint, made to write the
very same tokens, so that both decode the same rows. Times are CPU seconds, less the prompts' own.
The difference is near the noise, so the time inside the constraint's own code is given too.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import torch

import callgrove as cg
from callgrove.chat.constraints.options import OutputOptions
from callgrove.chat.constraints.plans import ReplyPlan
from callgrove.chat.schemas import misfit_of_call
from callgrove.chat.tools import parameters_of
from callgrove.data.splits import read_tasks
from callgrove.engine.learning.learner import compute_outputs
from callgrove.engine.sampling import sampler as sampling
from callgrove.engine.sampling.choice import choose
from callgrove.models.chats import load_chat
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Request


def timed(work):
    start = time.process_time()
    return work(), time.process_time() - start


def generate(sampler, requests):
    async def everything():
        return await asyncio.gather(*map(sampler.generate, requests))

    return asyncio.run(everything())


def with_prompts_cached(model, requests):
    sampler = sampling.BuiltinSampler(model, 2**15)
    generate(sampler, [replace(request, max_tokens=1, constraint=None) for request in requests])
    return sampler


def repeating(requests, completions):
    """Draws each token as usual, and then takes the one that the constrained reply had."""
    wanted = {r.seed: iter(c.ids) for r, c in zip(requests, completions, strict=True)}

    def chosen(logits, rows, running, draws):
        choose(logits, rows, running, draws)
        return [(next(wanted[request.seed]), 0.0) for request in running]

    return patch.object(sampling, "choose", chosen)


def is_valid(reply, tools):
    calls = reply.tool_calls
    flaws = (misfit_of_call(call.arguments, parameters_of(tools, call.name)) for call in calls)
    return bool(calls) and not reply.parse_error and not any(flaws)


def measure(model, template, tasks, first_seed, args):
    prompts = [template.render(t.messages, t.tools) for t in tasks for _ in range(args.group)]
    free = [
        Request(prompt.ids, args.max_tokens, 1.0, first_seed + n, template.stop_ids)
        for n, prompt in enumerate(prompts)
    ]

    found = Counter(replies=len(prompts))

    def own(work):
        """The same, with its time counted as the constraint's own."""

        def counted(*arguments):
            result, seconds = timed(lambda: work(*arguments))
            found["own_s"] += seconds
            return result

        return counted

    def constrained():
        plans = [own(ReplyPlan)(template, p, OutputOptions("required")) for p in prompts]
        held = [replace(r, constraint=plan.constraint) for r, plan in zip(free, plans, strict=True)]
        with patch.multiple(sampling, masked=own(sampling.masked), Cursor=own(sampling.Cursor)):
            drawn = generate(sampler, held)
        pairs = zip(plans, drawn, strict=True)
        return plans, drawn, [own(plan.finished)(one, args.max_tokens) for plan, one in pairs]

    sampler = with_prompts_cached(model, free)
    (plans, drawn, ended), found["held_s"] = timed(constrained)
    sampler = with_prompts_cached(model, free)
    with repeating(free, drawn):
        found["free_s"] = timed(lambda: generate(sampler, free))[1]

    turns = []
    for plan, completion in zip(plans, ended, strict=True):
        found["valid"] += is_valid(plan.read(completion, None), plan.prompt.tools)
        found["given_an_ending"] += completion.finish_reason == "length"
        ids = {"added_ids": plan.prompt.ids, "sampled_ids": completion.ids}
        turns.append(cg.Turn(**ids, logprobs=completion.logprobs, constraint=plan.constraint))
    found["tokens"] = sum(len(completion.ids) for completion in drawn)
    bare = [replace(turn, constraint=None) for turn in turns]
    logprobs, found["learner_held_s"] = timed(lambda: compute_outputs(model, turns, 4096))
    found["learner_free_s"] = timed(lambda: compute_outputs(model, bare, 4096))[1]
    pairs = zip(turns, logprobs, strict=True)
    return found, max(abs(a - b) for t, own in pairs for a, b in zip(t.logprobs, own, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trained", action="store_true")
    for flag, default in {"batches": 4, "tasks": 4, "group": 8, "max-tokens": 96}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    args = parser.parse_args()

    config = cg.Config(model=args.model, device="cpu", precision="fp32")
    template, model = load_chat(config)[0], load_model(ModelSpec(config), trainable=False)
    if not args.trained:
        torch.manual_seed(0)
        for weight in model.network.parameters():
            torch.nn.init.normal_(weight, std=0.02) if weight.ndim > 1 else weight.fill_(1)
    tasks = read_tasks(args.data)[0]
    # Each process reads the tokenizer once, whatever the length of the run.
    first = template.render(tasks[0].messages, tasks[0].tools)
    start_s = timed(
        lambda: (ReplyPlan(template, first, OutputOptions("required")), model.lexicon.tokens)
    )[1]

    total, gaps, ratios = Counter(), [], []
    for batch in range(args.batches):
        own = [tasks[1 + batch * args.tasks + n] for n in range(args.tasks)]
        found, gap = measure(model, template, own, batch * 10**6, args)
        total.update(found)
        gaps.append(gap)
        ratios.append(found["held_s"] / found["free_s"] - 1)
    summary = {key: total[key] for key in ("replies", "valid", "given_an_ending", "tokens")}
    summary |= {
        "largest_logprob_gap": max(gaps),
        "free_ms_per_token": 1000 * total["free_s"] / total["tokens"],
        "own_ms_per_token": 1000 * total["own_s"] / total["tokens"],
        "more_time": total["held_s"] / total["free_s"] - 1,
        "more_time_by_batch": [min(ratios), statistics.median(ratios), max(ratios)],
        "more_time_in_learner": total["learner_held_s"] / total["learner_free_s"] - 1,
        "start_s": start_s,
    }
    print(json.dumps(summary))


if __name__ == "__main__":
    main()
