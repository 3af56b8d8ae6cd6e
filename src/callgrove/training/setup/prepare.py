"""Everything that can be settled and checked before a model is loaded."""

import builtins
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from callgrove.chat.template import ChatTemplate
from callgrove.cluster.placement import check_settings
from callgrove.config import FUNCTION_KEYS, Config, Data, merge
from callgrove.data.reading import Purpose
from callgrove.data.splits import Splits, read_splits
from callgrove.envs import assistant
from callgrove.errors import InputError
from callgrove.records import Task
from callgrove.rewards.function_calls import calls_in
from callgrove.runs import earlier_stages
from callgrove.runs.folder import RunFolder
from callgrove.training.eval_sets import EvalSet, digest_of, read_sets
from callgrove.training.setup.combinations import (
    check_combination,
    warn_of_idle_settings,
)
from callgrove.training.setup.environments import brings_tasks, load_rollout, splits_of_environments
from callgrove.training.setup.fingerprints import check_unchanged, models_loaded_again, with_commits
from callgrove.training.setup.functions import DEFAULT, load_function, name_of
from callgrove.training.setup.offline_examples import OfflineExamples
from callgrove.training.setup.reopening import continued
from callgrove.training.setup.resolving import resolve, with_reward_for
from callgrove.training.setup.retriever import check_retriever
from callgrove.training.setup.rewards import load_reward
from callgrove.training.setup.unused_settings import allows_warm_start
from callgrove.training.setup.winnable import SAMPLE, AnswerCheck
from callgrove.training.updater import uses_reference
from callgrove.util.lookup import check_not_importing

BUILT_IN_LOOP, OWN_LOOP, SERVICE_LOOP = "built-in", "own", "service"
"""A run is resumed only by the kind of loop that began it. A service's has no tasks."""
_LONGEST_WARM_START = 100
_RUNS = Path("runs")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    config: Config
    functions: dict[str, Any]
    splits: Splits
    folder: RunFolder
    examples: OfflineExamples | None
    """How rows become examples, if the algorithm is offline."""
    commits: dict[str, str]
    """Each Hub model's name as it was given, and by its commit."""
    given: Config
    """The settings before presets and defaults were filled in."""
    answers: AnswerCheck
    resume: bool
    loop: str
    sets: Mapping[str, EvalSet]

    def tasks_at(
        self, places: Iterable[int], metrics: list[dict[str, float]], draw: int = 0
    ) -> list[Task]:
        """The tasks at these places of the run's order. `metrics` counts any that are skipped.

        A later `draw` gives others in their place, from the same parts of a mix.
        """
        seed = f"{self.config.seed}~{draw}" if draw else self.config.seed
        tasks, left_out = self.answers.draw(self.splits.train, places, self.splits.shares, seed)
        if left_out:
            metrics.append({"dropped/unwinnable": left_out})
        return tasks


def prepare(
    config: Config, *, resume: bool = False, loop: str = BUILT_IN_LOOP, trust: bool = False
) -> Setup:
    check_not_importing()
    given, own_loop, has_tasks = config, loop != BUILT_IN_LOOP, loop != SERVICE_LOOP
    if resume:
        folder = _folder_to_resume(given.out, loop)
        commits, before = folder.info().get("commits", {}), earlier_stages.recorded_before(folder)
        config = continued(folder, given, commits, trust=trust)
    else:
        folder, commits, before = _new_folder(given.out), {}, None
        if given.data.eval and not (given.data.train or brings_tasks(given)):
            raise InputError(
                "data.eval is set, but there is nothing to train on. Set data.train too."
            )
        config = resolve(given, has_tasks=has_tasks)
    config = config.updated({"out": str(folder.path), "date": config.date or date.today()})
    check_combination(config, own_loop=loop == OWN_LOOP)
    check_settings(config, own_loop=own_loop)
    examples = None
    if not (config.plays or config.trains_retriever):
        examples = OfflineExamples(with_commits(config, commits), _load_role(config, "parser"))
    splits = load_splits(config, examples, before) if has_tasks else Splits([], [])
    # After the data is read, so that a mistake in it shows before the Hub is asked.
    config = with_commits(with_reward_for(config, splits.reward), commits)
    functions = load_functions(config)
    sets = _eval_sets(config, functions["parser"], splits)
    if resume:
        if digest_of(sets) != folder.info().get("sets", {}):
            raise InputError(
                f"eval.sets are not those that the run in {folder.path} began with, so their "
                "results would not compare. Put them back as they were."
            )
        needs_initial = (
            own_loop
            or config.shaping.kl
            or config.teacher.hint
            or uses_reference(config, functions["loss"])
        )
        others = models_loaded_again(config)
        check_unchanged(folder, [config.model, *others] if needs_initial else others)
        if splits.digest != folder.info()["data_hash"]:
            raise InputError(
                f"The tasks are not those that the run in {folder.path} began with: the data has "
                "changed, or an earlier release misread it (CHANGELOG.md). Put it back as it was, "
                "or start a new run from these weights with model=RUN@STEP."
            )
    else:
        warn_of_idle_settings(config, own_loop=own_loop)
        config = _suited_to_guides(_with_steps(config, given, len(splits.train)), splits)
    _check_vocabularies(config)
    check_retriever(config, splits)
    # In a mix, `data.held_out` is the number for each rollout, so their sum cannot be stored.
    splits_one_source = config.data.train and not config.data.eval and not brings_tasks(config)
    if splits_one_source and config.plays and config.data.held_out is None:
        config = config.updated({"data": {"held_out": splits.held_out_sources}})
    template = partial(_load_template, config, functions["parser"])
    answers = AnswerCheck(config, functions, template, own_loop=own_loop)
    answers.check_start(splits)
    return Setup(
        config, functions, splits, folder, examples, commits, given, answers, resume, loop, sets
    )


def _eval_sets(config: Config, parser: Any, splits: Splits) -> dict[str, EvalSet]:
    if not config.eval.sets:
        return {}
    if config.eval.every == 0 or not splits.held_out:
        raise InputError(
            "eval.sets are evaluated along with the held-out tasks, and this run evaluates none. "
            "Set data.held_out or data.eval, and leave out eval.every=0."
        )
    return read_sets(config, parser, splits.trained_keys())


def _new_folder(out: str | None) -> RunFolder:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    names = (_RUNS / (f"{stamp}-{n}" if n else stamp) for n in count())
    folder = RunFolder(out or next(p for p in names if not p.exists()))
    if folder.exists and hasattr(builtins, "__IPYTHON__"):  # A notebook's cell is being run again.
        beside = (Path(f"{folder.path}-{number}") for number in count(2))
        folder = RunFolder(next(path for path in beside if not path.exists()))
        _log.warning(
            "%s already holds a run, which stays as it is. This one is %s, its result's `out`. To "
            "continue the first, pass resume=True.",
            *(out, folder.path),
        )
    folder.check_unused()
    return folder


def _folder_to_resume(out: str | None, loop: str) -> RunFolder:
    files = sorted(_RUNS.glob("*/run.json"), key=lambda file: -file.stat().st_mtime)
    trained = (file.parent for file in files if not RunFolder(file.parent).is_bench)
    folder = RunFolder(out or next(trained, _RUNS))
    if not folder.exists:
        raise InputError(
            f"There is no run to resume in {folder.path}. Name its folder with out=FOLDER, "
            "or start one without --resume."
        )
    if folder.is_bench:
        raise InputError(f"{folder.path} is a benchmark's. Run its `callgrove bench` again.")
    if folder.info()["loop"] != loop:
        raise InputError(
            f"The run in {folder.path} was made by another training loop. Resume it the way it "
            "was started: your own loop with resume=True, serve --train, or else "
            "train --resume."
        )
    return folder


def _load_template(config: Config, parser: Any) -> ChatTemplate:
    from callgrove.models.chats import load_chat  # Imports torch.

    return load_chat(config, parser)[0]


def _with_steps(config: Config, given: Config, rows: int) -> Config:
    """Set `steps` to what the passes over the data take, unless the user has set it."""
    passes = config.epochs if config.offline else config.data.passes
    if not passes:
        return config
    steps = math.ceil(passes * rows / config.tasks_per_step)
    if "steps" not in given.model_fields_set:
        return config.updated({"steps": steps})
    if config.steps != steps and (passes != 1 or not config.offline):
        key = "epochs" if config.offline else "data.passes"
        _log.warning("steps=%d holds, though %s=%g is %d.", config.steps, key, passes, steps)
    return config


def _check_vocabularies(config: Config) -> None:
    for role, model in (("critic", config.critic.model), ("teacher", config.teacher.model)):
        if not model:
            continue
        from callgrove.models.metadata import load_tokenizer  # Imports torch.

        ours, theirs = (load_tokenizer(name).get_vocab() for name in (config.model, model))
        if not ours.items() <= theirs.items():
            raise InputError(
                f"The {role} reads the policy's ids, and {model} has another vocabulary than "
                f"{config.model}. Set {role}.model to a model with the policy's tokenizer."
            )


def _suited_to_guides(config: Config, splits: Splits) -> Config:
    """A weak model learns mostly from guides, which bear larger steps, and need fewer as it learns.

    Tasks that expect no calls keep RL's rate, so that there `guidance` changes little.
    """
    if not config.guidance or config.offline or config.optim.lr:
        return config
    if not any(calls_in(task.answer) for task in splits.train[:SAMPLE]):
        return config
    own: dict[str, Any] = {"optim": {"weak_model_factor": 10 / 3, "schedule": "linear"}}
    if allows_warm_start(config):
        epoch = math.ceil(len(splits.train) / config.tasks_per_step)
        # It ends once the model has learned. The bound by `steps` only keeps a trial run short.
        own["warm_start"] = min(10 * config.steps, epoch, _LONGEST_WARM_START)
    return Config(**merge(own, config.given()))


def load_functions(config: Config, roles: Sequence[str] = FUNCTION_KEYS) -> dict[str, Any]:
    """The function for each role, or None where callgrove uses its own way."""
    return {role: _load_role(config, role) for role in roles}


def _load_role(config: Config, role: str) -> Any:
    setting = getattr(config, role)
    if name_of(role, setting.use) == DEFAULT:
        if setting.model_extra:
            raise InputError(
                f"{role}.{next(iter(setting.model_extra))} is a parameter for a function of your "
                f"own. Name one as {role}=FILE.py:FUNCTION."
            )
        return None
    if role == "rollout":
        return load_rollout(setting)
    return load_reward(config) if role == "reward" else load_function(role, setting)


def load_splits(
    config: Config,
    examples: OfflineExamples | None = None,
    trained_before: Collection[str] | None = None,
) -> Splits:
    """By default, `trained_before` is what earlier runs trained the config's model on."""
    if trained_before is None:
        trained_before = earlier_stages.trained_before(config)
    read = partial(
        read_splits,
        evaluates=config.eval.every != 0,
        purpose=examples.purpose if examples else Purpose(parser=_load_role(config, "parser")),
        trained_before=trained_before,
    )
    return replace(_splits_of(config, read), trained_before=trained_before)


def _splits_of(config: Config, read: Callable[[Data], Splits]) -> Splits:
    data = config.data
    if config.plays and brings_tasks(config):
        return splits_of_environments(config, read)
    if data.train:
        return read(data)
    if config.on_pairs and not data.eval:
        raise InputError(f"{config.algorithm} needs preference pairs. Set data.train=FILE.")
    if not data.eval and brings_tasks(config):
        raise InputError(f"{config.algorithm} needs replies to learn from. Set data.train=FILE.")
    if data.tools and not data.eval:
        raise InputError("data.tools is set, but no file of tasks. Set data.train too.")
    train, held_out = (
        assistant.tasks(held_out=side, version=data.built_in) for side in (False, True)
    )
    if data.eval:
        return replace(read(data), train=train)
    return Splits(train, held_out[: data.held_out])
