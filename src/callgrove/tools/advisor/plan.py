"""Write a commented config for a model, data and hardware, and estimate its memory and time."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from callgrove.cluster.placement import check_settings
from callgrove.config import Config, long_form, merge
from callgrove.config.hardware import Mesh
from callgrove.config.overrides import flatten
from callgrove.errors import InputError
from callgrove.models.loading import completed
from callgrove.runs.findings.history import Finding
from callgrove.tools.advisor import choices
from callgrove.tools.advisor.choices import Choices
from callgrove.tools.advisor.hardware import GB, Hardware
from callgrove.tools.advisor.probe import probe
from callgrove.tools.advisor.rehearsal.job import Rehearsal
from callgrove.tools.advisor.rehearsal.report import describe_parts, in_gb
from callgrove.tools.advisor.timing import seconds_for, sizes_of
from callgrove.tools.advisor.workload import StepShape, Workload, unknown_turns
from callgrove.tools.commented_config import commented_toml
from callgrove.training.setup.combinations import check_combination
from callgrove.training.setup.prepare import Setup, prepare
from callgrove.training.setup.resolving import resolve, with_reward_for
from callgrove.training.setup.rewards import models_in


@dataclass(frozen=True)
class Plan:
    document: dict[str, Any]
    findings: list[Finding]
    text: str
    """The config, as commented TOML."""


def make_plan(given: Config, kind: str, hardware: Hardware, *, probing: bool = False) -> Plan:
    """What the user has set is kept, and the rest is chosen around it."""
    if given.trains_retriever:
        raise InputError("algorithm=retriever needs no plan. Check it with train --dry-run.")
    parameters, sizes = sizes_of(resolve(given).model)
    chosen = choices.algorithm(kind, has_experts=sizes.experts > 1)
    if "algorithm" in given.model_fields_set:
        chosen = {}
    setup = prepare(_with(given, chosen))
    if kind == "reward_model" and not (models_in(setup.config.reward) or given.reward.use):
        raise InputError("Name the reward model too, as reward=MODEL_OR_RUN.")
    work = Workload.of(setup)
    chosen |= choices.batch(setup.config, work, hardware)
    findings, sampled = list[Finding](), None
    if probing and StepShape.of(setup.config).episodes:
        config = with_reward_for(resolve(_with(given, chosen)), setup.splits.reward)
        sampled, findings = probe(setup, config)
        if "episodes/tokens" in sampled:
            work = replace(work, episode_tokens=sampled["episodes/tokens"], knows_turns=True)
    layout, rehearsal = _first_that_fits(given, chosen, setup, work, hardware)
    chosen, config = chosen | layout, rehearsal.config
    if "optimizer" not in given.model_fields_set:
        why = f"A starting point for {_size(parameters)}. Halve it if the results get worse."
        chosen["optim.lr"] = config.optim.lr, why
    findings = [*_findings(rehearsal), *findings]
    own = flatten(given.given())
    chosen = {key: choice for key, choice in chosen.items() if key not in own}
    settings = {"model": given.model} | own | _values(chosen)
    reasons = {key: reason for key, (_, reason) in chosen.items()}
    figures = {"memory": _memory(rehearsal), "time": _time(rehearsal)}
    subject = {"algorithm": config.algorithm, "reward_kind": kind, "hardware": hardware.name}
    document = {**subject, "config": long_form(settings), "reasons": reasons, **figures}
    summary = _summary(rehearsal, **figures)
    return Plan(document | {"probe": sampled}, findings, commented_toml(summary, settings, reasons))


def _values(chosen: Choices) -> dict[str, Any]:
    return {key: value for key, (value, _) in chosen.items()}


def _with(given: Config, chosen: Choices) -> Config:
    return Config(**merge(_values(chosen), given.given()))


def _first_that_fits(
    given: Config, chosen: Choices, setup: Setup, work: Workload, hardware: Hardware
) -> tuple[Choices, Rehearsal]:
    """Return the first layout that fits in memory, or else the one that needs least."""
    tried, refusal = [], InputError(f"No layout suits {hardware.name}.")
    for layout in choices.layouts(setup.config, hardware):
        layout = _around(given.mesh, layout)
        try:
            config = resolve(_with(given, chosen | layout))
            check_combination(config, own_loop=False)
            check_settings(config)
            config = with_reward_for(config, setup.splits.reward)
            config = completed(config, fast_bf16=hardware.bf16)
            rehearsal = Rehearsal(config, setup.functions, work, hardware)
        except InputError as error:
            refusal = error
            continue
        # Running takes seconds, so a layout that cannot fit is passed over without it.
        if rehearsal.may_fit and rehearsal.run().fits:
            return layout, rehearsal
        tried.append((layout, rehearsal))
    if not tried:
        raise refusal
    layout, rehearsal = min(tried, key=lambda one: one[1].certain)
    return layout, rehearsal.run()


def _around(mesh: Mesh, layout: Choices) -> Choices:
    """The user's own axes stay, and the ranks that they leave are sharded."""
    if not mesh.model_fields_set - {"offload"}:
        return layout
    rest = {key: choice for key, choice in layout.items() if not key.startswith("mesh.")}
    if "shard" in mesh.model_fields_set or "mesh.shard" not in layout:
        return rest
    ranks = math.prod(layout[key][0] for key in layout.keys() - rest.keys())
    why = "FSDP shards the model over the GPUs that the other axes leave."
    return rest | {"mesh.shard": (max(1, ranks // mesh.size), why)}


def _memory(rehearsal: Rehearsal) -> dict[str, Any]:
    learner, sampler = (in_gb(rehearsal.devices.get(role, {})) for role in ("learner", "sampler"))
    is_cpu = rehearsal.hardware.device == "cpu"
    check = "checked against measured runs on a CPU" if is_cpu else "measured only on single GPUs"
    return {
        "per_device_gb": learner["peak_gb"],
        "available_gb": round(rehearsal.hardware.memory / GB, 2),
        "sampler_gb": sampler["peak_gb"] or None,
        "parts_gb": learner["parts_gb"],
        "fits": rehearsal.fits,
        "basis": f"rehearsed, and {check}",
    }


def _time(rehearsal: Rehearsal) -> dict[str, Any]:
    config, work, hardware = rehearsal.config, rehearsal.work, rehearsal.hardware
    seconds = seconds_for(config, work, hardware, rehearsal.functions["loss"])
    steps, both = work.steps(config), (seconds["sampling"], seconds["update"])
    step = max(both) if config.staleness and hardware.device == "cuda" else sum(both)
    evaluations = 1 + (math.ceil(steps / config.eval.every) if config.eval.every else 1)
    return {
        "steps": steps,
        "step_seconds": float(f"{step:.2g}"),
        "total_seconds": float(f"{steps * step + evaluations * seconds['evaluation']:.2g}"),
    }


def _summary(rehearsal: Rehearsal, memory: dict[str, Any], time: dict[str, Any]) -> list[str]:
    config, work, hardware = rehearsal.config, rehearsal.work, rehearsal.hardware
    parts, apart = describe_parts(rehearsal.devices["learner"]), ""
    if memory["sampler_gb"]:
        apart = f" A sampler's GPU has {memory['sampler_gb']:.1f} GB in use."
    unit = "examples" if config.offline else "prompts"
    size = _size(sizes_of(config.model)[0])
    return [
        f"{config.algorithm} for {config.model} ({size}) on {hardware.name}.",
        f"Data: {work.tasks} tasks and {work.held_out} held out. The first {unit} have "
        f"{work.mean:.0f} tokens on average and {work.longest} at most, of which "
        f"{work.shared:.0f} are shared.",
        f"Memory: about {memory['per_device_gb']:.1f} of {memory['available_gb']:.0f} GB on each "
        f"device ({parts}).{apart} This is {memory['basis']}.",
        f"Time: roughly {_duration(time['step_seconds'])} a step, and "
        f"{_duration(time['total_seconds'])} for {time['steps']} steps with evaluation. "
        "It may be off by a factor of two or more.",
    ]


def _size(count: int) -> str:
    return f"{count / 1e9:.3g}B parameters" if count >= 1e9 else f"{count / 1e6:.3g}M parameters"


def _duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next((one for one in units if seconds >= 2 * one[1]), ("s", 1))
    return f"{max(1, seconds / size):.0f} {unit}"


def _findings(rehearsal: Rehearsal) -> Iterator[Finding]:
    config, work = rehearsal.config, rehearsal.work
    if not rehearsal.fits:
        message = f"The smallest layout does not fit. {rehearsal.problems[0].message}"
        fix = "Use a smaller model, shorter prompts and replies, or more devices."
        yield Finding("does_not_fit", message, fix)
    if work.note:
        yield Finding("tasks_fail", work.note, "See why with `callgrove data check`.")
    if (few := work.held_out) < 100 and config.eval.every != 0:
        message = f"{few} held-out tasks are too few to show a gain of under 15 points or so."
        yield Finding("few_held_out", message, "Add tasks, or set data.held_out or data.eval.")
    yield from unknown_turns(work, "The time counts one, and the memory the most.")
    kept = config.checkpoint.keep + 1  # The next is written before the oldest goes.
    needed = 0 if config.lora.rank else 12 * sizes_of(config.model)[0] * kept
    out = Path(config.out or "runs").expanduser().resolve()
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    if rehearsal.hardware.is_here and needed > (free := shutil.disk_usage(nearest).free):
        message = f"Checkpoints take {needed / GB:.0f} GB, and {nearest} has {free / GB:.0f} free."
        fix = "Set `out` to a larger disk, checkpoint.keep=1, or lora.rank."
        yield Finding("disk", message, fix)
