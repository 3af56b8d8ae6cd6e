"""Rehearse a config on some hardware, and report the result."""

import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from callgrove.cluster import colocation
from callgrove.cluster.placement import check_settings, gpus_by_role, needs_workers
from callgrove.config import MODEL_FUNCTION_KEYS, Config
from callgrove.errors import InputError
from callgrove.models.loading import completed
from callgrove.models.memory.budgets import count_parameters
from callgrove.models.metadata import has_tokenizer, load_architecture
from callgrove.models.pretrained import is_dequantised
from callgrove.runs.findings.history import Finding
from callgrove.tools.advisor.hardware import GB, Hardware, described, found
from callgrove.tools.advisor.rehearsal.job import Rehearsal
from callgrove.tools.advisor.workload import Workload, unknown_turns
from callgrove.training.console import say
from callgrove.training.setup.combinations import check_combination
from callgrove.training.setup.environments import brings_tasks
from callgrove.training.setup.prepare import load_functions, prepare
from callgrove.training.setup.resolving import resolve

_GUESSED_PROMPT = 2048


def rehearse(given: Config, hardware: Hardware | None) -> tuple[dict[str, Any], list[str]]:
    """Return the result as a document, and as lines of text without its findings."""
    given = given.updated({"out": None})  # It is not written to, and may hold an earlier run.
    config = resolve(given, has_tasks=False)
    if config.trains_retriever:
        raise InputError("algorithm=retriever runs on one device. Check it with train --dry-run.")
    load_architecture(config.model)  # Its error says more than a missing tokenizer would.
    findings = list(_of_quantised_files(config))
    if has_tokenizer(config.model):
        setup = prepare(given)
        config, functions, work = setup.config, setup.functions, Workload.of(setup)
        findings += unknown_turns(work, "It is taken to fill each micro-batch.")
    else:
        check_combination(config, own_loop=False)
        check_settings(config)
        functions = load_functions(config, ("loss", *MODEL_FUNCTION_KEYS))
        work = Workload(0, 0, _GUESSED_PROMPT, _GUESSED_PROMPT, 0, knows_turns=False)
        message = (
            f"{config.model} has no tokenizer, so the data was not read. Prompts are taken to have "
            f"{_GUESSED_PROMPT} tokens, and to fill each micro-batch."
        )
        findings.append(Finding("no_tokenizer", message, "Put its files beside config.json."))
    hardware = _enough_for(config, hardware)
    config = completed(config, fast_bf16=hardware.bf16)
    say(f"Rehearsing a step for {hardware.name}...")
    rehearsal = Rehearsal(config, functions, work, hardware).run()
    findings = [*rehearsal.problems, *_warnings(rehearsal), *findings]
    document = _document(rehearsal) | {"findings": findings}
    return document, list(_lines(rehearsal, document))


def _enough_for(config: Config, hardware: Hardware | None) -> Hardware:
    """The hardware to rehearse for. A kind of GPU stands for as many as the settings ask for."""
    if hardware is None and config.device in ("cpu", "mps"):
        return found(config.device)
    hardware = hardware or described("80 GB")
    if hardware.device != "cuda" or hardware.is_counted:
        return hardware
    cluster, needed = config.cluster, sum(gpus_by_role(config, training=True).values())
    each = cluster.gpus_per_node or math.ceil(needed / cluster.nodes)
    name = f"{each * cluster.nodes} x {hardware.memory / 2**30:.0f} GB"
    return replace(hardware, name=name, per_node=each, nodes=cluster.nodes)


def _warnings(rehearsal: Rehearsal) -> Iterator[Finding]:
    if rehearsal.flat_reason and rehearsal.config.tree:
        yield Finding(
            "flat_path",
            f"The model does not run on the token tree, since {rehearsal.flat_reason}. It trains "
            "correctly, but computes a shared prompt again for each sample.",
            "Allow for the time, or use a model that is on the tree.",
        )
    if rehearsal.loss_error:
        yield Finding(
            "loss_raised",
            f"The loss raised {rehearsal.loss_error}\nA plain one stood in for it.",
            "Mend it, unless that comes from checking values: a rehearsal's tensors have none.",
        )
    if rehearsal.functions.get("load_model"):
        yield Finding(
            "own_loader",
            "load_model reads weights, so the model was made from its config without it.",
            "Allow for what your function adds to the model.",
        )


def _of_quantised_files(config: Config) -> Iterator[Finding]:
    architecture = load_architecture(config.model)
    if is_dequantised(config.model):
        if needs_workers(config):
            yield Finding(
                "plain_copy",
                f"{config.model} is stored quantised. The controller first writes a plain copy, "
                "from which the ranks load and any server is started.",
                f"Give it {4 * count_parameters(architecture) / GB:.0f} GB of host memory, and as "
                "much disk in `out`.",
            )
    elif stored := getattr(architecture, "quantization_config", None):
        raise InputError(
            f"{config.model} is quantised by {stored.get('quant_method')}, which cannot be undone "
            "or rehearsed. Name the model that it was made from, with lora.bits=4 to save memory."
        )


def _document(rehearsal: Rehearsal) -> dict[str, Any]:
    return {
        "path": "flat" if rehearsal.flat_reason else "tree",
        "fits": rehearsal.fits,
        "peak_gb": max(in_gb(parts)["peak_gb"] for parts in rehearsal.devices.values()),
        "available_gb": round(rehearsal.hardware.memory / GB, 2),
        "hardware": rehearsal.hardware.name,
        "roles": {role: in_gb(parts) for role, parts in rehearsal.roles.items()},
        "micro_batch_tokens": rehearsal.config.micro_batch_tokens,
        "weights": rehearsal.route and rehearsal.route.name,
        "commands": rehearsal.commands(),
    }


def _lines(rehearsal: Rehearsal, document: dict[str, Any]) -> Iterator[str]:
    config, hardware, work = rehearsal.config, rehearsal.hardware, rehearsal.work
    yield f"{config.algorithm} for {config.model} in {config.precision}, on {hardware.name}."
    yield f"Path: {document['path']}"
    replies = "" if config.offline else f", replies of {work.longest_reply(config)}"
    yield (
        f"Tokens: {'examples' if config.offline else 'prompts'} of {work.longest}{replies}, "
        f"micro-batches of up to {config.micro_batch_tokens}"
    )
    if work.tasks and not (config.data.train or brings_tasks(config)):
        yield "These are the built-in task's. Name yours with data.train=FILE."
    for role, parts in rehearsal.roles.items():
        name = role.replace("_", " ").capitalize()
        yield f"{name}: {sum(parts.values()) / GB:.1f} GB ({describe_parts(parts)})"
    memory = f"{hardware.memory / GB:.1f} GB ({hardware.memory / 2**30:.0f} GiB)"
    if not rehearsal.fits:
        yield f"It does not fit in devices of {memory}."
    else:
        yield f"It fits: the fullest device has {document['peak_gb']:.1f} GB in use, of {memory}."
    if server := rehearsal.roles.get("sampler", {}).get("server"):
        tokens = colocation.cached_tokens(config, server / (1 + len(config.policies)))
        yield (
            f"A server fills its share with a cache of about {tokens:,} tokens, so judge the "
            "headroom by the learner."
        )
    if rehearsal.route:
        yield f"Weights go {rehearsal.route}."
    for policy, words in document["commands"].items():
        yield f"Server of the {policy}: {shlex.join(words)}"


def in_gb(parts: Mapping[str, float]) -> dict[str, Any]:
    listed = {name: round(size / GB, 2) for name, size in parts.items() if size}
    return {"peak_gb": round(sum(parts.values()) / GB, 2), "parts_gb": listed}


def describe_parts(parts: Mapping[str, float]) -> str:
    shown = ((name.replace("_", " "), size / GB) for name, size in parts.items())
    return ", ".join(f"{name} {size:.1f}" for name, size in shown if size >= 0.05)
