"""Sample a few tasks before training, to see whether there is anything to learn from."""

import random
from contextlib import closing

from callgrove.config import SCALE_KEYS, Config
from callgrove.runs.findings.history import Finding
from callgrove.runs.findings.of_replies import room_for_replies
from callgrove.runs.metrics import describe_groups
from callgrove.training.engine import Engine
from callgrove.training.progress import progress
from callgrove.training.setup.prepare import Setup

TASKS = 8


def probe(setup: Setup, config: Config) -> tuple[dict[str, float], list[Finding]]:
    """Sample in this process, whatever hardware the run itself will have."""
    local = Config(**{key: value for key, value in config.given().items() if key not in SCALE_KEYS})
    group_size = max(4, min(8, config.group_size))
    local = local.updated({"limits.unscored": 1, "critic.gpus": 0, "group_size": group_size})
    train, rollout = setup.splits.train, setup.functions["rollout"]
    picked = random.Random(config.seed).sample(range(len(train)), min(TASKS, len(train)))
    tasks = [train[index] for index in picked]
    with (
        closing(Engine(local, setup.functions, trainable=False)) as engine,
        progress(f"Sampling {len(tasks)} tasks", len(tasks)) as advance,
    ):
        groups = engine.collector.collect(rollout, tasks, batch="probe", poll=advance)
    metrics = describe_groups(groups)
    if episodes := [episode for group in groups for episode in group.episodes]:
        turns = [turn for episode in episodes for turn in episode.turns]
        sampled = sum(len(turn.sampled_ids) for turn in turns)
        later_prompts = sum(len(turn.added_ids) for turn in turns if turn.index)
        metrics["episodes/tokens"] = (sampled + later_prompts) / len(episodes)
    errors = [episode.error for group in groups for episode in group.unscored]
    return metrics, _findings(metrics, config, errors)


def _findings(metrics: dict[str, float], config: Config, errors: list[str | None]) -> list[Finding]:
    findings = []
    if errors:
        message = f"{len(errors)} sampled episodes are unscored, such as by: {errors[0]}"
        findings.append(Finding("unscored", message, "Mend the rollout or the reward."))
    if (share := metrics.get("replies/truncated", 0)) > 0.5:
        limit = config.sampling.max_tokens
        message = f"{share:.0%} of the sampled replies are cut off at {limit} tokens."
        findings.append(Finding("truncation", message, room_for_replies(limit)))
    if metrics["episodes/scored"] and metrics.get("groups/no_signal", 0) > 0.9:
        message = (
            f"Within each sampled group all rewards are equal ({metrics['reward/mean']:.3g} on "
            "average), so nothing would be learned."
        )
        fix = "Give partial credit in `reward`, or start from a stronger model or algorithm=sft."
        if metrics.get("reward/correct", 0) > 0.9:
            fix = "The model solves these. Use harder tasks."
        findings.append(Finding("no_signal", message, fix))
    return findings
