"""Estimate the tokens in a run's steps from its real prompts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Self

import numpy as np

from callgrove.chat.parsing import THINKING
from callgrove.chat.replies import encode
from callgrove.chat.template import ChatTemplate
from callgrove.config import Config
from callgrove.data.expected import plain_answer
from callgrove.models.tree.trie import build_tree
from callgrove.rewards.function_calls import calls_in
from callgrove.runs.findings.history import Finding
from callgrove.tools.preview import first_prompts
from callgrove.training.setup.prepare import Setup
from callgrove.util.storage import to_json

_ASKING_ONCE = (None, "single_turn", "shortlist", "varied")

_ROWS = 200


@dataclass(frozen=True)
class StepShape:
    """What a step does with its tasks. The defaults are offline training, which samples none."""

    sampled_tasks: int = 0
    """The tasks of a step for which episodes are sampled."""
    group_size: int = 1
    epochs: int = 1
    """The passes of the update over one step's batch."""
    old_logprob_passes: int = 0
    """1 if the batch's logprobs are computed before the update, as several updates need."""
    held_out_passes: int = 0
    """1 if an evaluation runs the learner over the held-out data, to get its loss."""
    data_passes: float | None = None
    """The passes over the training data, if they determine the number of steps."""

    @classmethod
    def of(cls, config: Config) -> Self:
        if config.offline:
            return cls(held_out_passes=1, data_passes=config.epochs)
        return cls(
            sampled_tasks=config.tasks_per_step,
            group_size=config.group_size,
            epochs=config.epochs,
            old_logprob_passes=1 if config.minibatches * config.epochs > 1 else 0,
            data_passes=config.data.passes,
        )

    @property
    def episodes(self) -> int:
        return self.sampled_tasks * self.group_size


@dataclass(frozen=True)
class Workload:
    """The sizes of a run's data. Offline, a "prompt" here is a whole example."""

    tasks: int
    held_out: int
    longest: int
    """The tokens in the longest prompt."""
    mean: float
    shared: float
    """The tokens of a prompt that it has in common with the others of a step."""
    call_tokens: int | None = None
    """The tokens in the longest answer, if the answers are tool calls."""
    episode_tokens: float | None = None
    """The mean tokens that an episode adds to its first prompt, if some were sampled."""
    note: str = ""
    thinks: bool = False
    """Whether the template lets replies begin with thinking."""
    knows_turns: bool = True
    """False if an episode may go on past its first reply, for a length that nobody measured."""

    @classmethod
    def of(cls, setup: Setup) -> Self:
        tasks, calls, note = setup.splits.train[:_ROWS], None, ""
        thinks, is_single_turn = False, True
        if setup.examples:
            turns = (setup.examples.of(task).turns for task in tasks)
            rows = [[turn.prompt_ids + turn.sampled_ids for turn in own] for own in turns]
        else:
            prompts, template, note = first_prompts(setup)
            rows = [[prompt] for prompt in prompts]
            thinks = _thinks(template, prompts[0])
            is_single_turn = setup.config.rollout.use in _ASKING_ONCE
            if not thinks and all(calls_in(task.answer) for task in tasks):
                answers = (to_json(plain_answer(task.answer)) for task in tasks)
                calls = max(len(encode(template.tokenizer, answer)) for answer in answers)
        sizes, few = [_tree_size(row) for row in rows], rows[:8]
        saved = sum(sizes[:8]) - _tree_size([ids for row in few for ids in row])
        counts = len(setup.splits.train), len(setup.splits.held_out)
        shared = saved / max(1, len(few) - 1)
        work = cls(*counts, max(sizes), fmean(sizes), shared, calls, note=note, thinks=thinks)
        return replace(work, knows_turns=is_single_turn)

    def reply(self, config: Config) -> float:
        most = config.sampling.max_tokens
        return self.episode_tokens or min(most, self.call_tokens or most)

    def longest_reply(self, config: Config) -> int:
        return int(max(self.episode_tokens or 0, config.sampling.max_tokens))

    def evaluated_tasks(self, config: Config) -> int:
        return 0 if config.eval.every == 0 else self.held_out

    def most_episodes(self, config: Config) -> int:
        """The most episodes that are sampled together, in a step or in an evaluation."""
        evaluation = self.evaluated_tasks(config) * config.eval.samples
        return max(1, StepShape.of(config).episodes, evaluation)

    def most_sampled_tokens(self, config: Config) -> int:
        """The most distinct tokens that the sampler holds, in a step or in an evaluation."""
        tasks = self.evaluated_tasks(config)
        evaluation = self.prompt_tokens(config, tasks) + tasks * self.reply(config)
        return int(max(evaluation, self.batch_tokens(config, StepShape.of(config).sampled_tasks)))

    def prompt_tokens(self, config: Config, tasks: int) -> float:
        if not tasks:
            return 0
        if not config.tree:
            return tasks * self.mean * StepShape.of(config).group_size
        return self.shared + tasks * max(0.0, self.mean - self.shared)

    def batch_tokens(self, config: Config, tasks: int) -> float:
        """The tokens to compute for so many prompts and one step's sampled replies."""
        # The samples of a task begin alike, and some groups have nothing to teach.
        replies = (0.7 if config.tree else 1) * StepShape.of(config).episodes
        return self.prompt_tokens(config, tasks) + replies * self.reply(config)

    def steps(self, config: Config) -> int:
        passes = StepShape.of(config).data_passes
        if passes and "steps" not in config.model_fields_set:
            return math.ceil(passes * self.tasks / config.tasks_per_step)
        return config.steps


def unknown_turns(work: Workload, assumed: str) -> list[Finding]:
    if work.knows_turns:
        return []
    message = f"This rollout may ask for more than one reply to a prompt. {assumed}"
    return [Finding("turns_unknown", message, "`callgrove plan --probe` measures its episodes.")]


def _thinks(template: ChatTemplate, prompt: Sequence[int]) -> bool:
    source = str(template.tokenizer.chat_template)
    is_closed = template.decode(prompt).rstrip().endswith(tuple(THINKING.values()))
    return not is_closed and any(mark in source for mark in (*THINKING, "<|channel|>analysis"))


def _tree_size(sequences: Sequence[Sequence[int]]) -> int:
    return len(build_tree([np.array(ids, np.int64) for ids in sequences]).tokens)
