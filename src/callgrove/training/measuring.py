"""Measure a model, or what a run has trained, on held-out tasks."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from callgrove.config import Config
from callgrove.data.sources import describe_source, entries
from callgrove.envs.shortlist import ToolRetriever
from callgrove.errors import InputError
from callgrove.records import Evaluation, Group, Task
from callgrove.runs import earlier_stages
from callgrove.runs.checkpoints import run_behind
from callgrove.runs.folder import RunFolder
from callgrove.training.console import describe_model, describe_tasks, say
from callgrove.training.engine import Engine
from callgrove.training.eval_sets import evaluate_sets, measures_of, read_sets
from callgrove.training.evaluation import evaluate
from callgrove.training.offline import OfflineSource
from callgrove.training.retrieval import evaluate_retriever
from callgrove.training.setup.offline_examples import OfflineExamples
from callgrove.training.setup.prepare import load_functions, load_splits
from callgrove.training.setup.resolving import resolve, with_reward_for
from callgrove.training.setup.trained import config_of_run


@dataclass(frozen=True)
class Measurement:
    config: Config
    tasks: Sequence[Task]
    examples: OfflineExamples | None
    run: RunFolder | None

    @classmethod
    def of(cls, model: str, given: Mapping[str, Any], *, trust: bool = False) -> Self:
        if "out" in given:
            raise InputError("An evaluation writes no files. Remove `out`, and see --json.")
        if found := run_behind(model):
            config = config_of_run(model, found[0], given, trust=trust)
        else:
            config = resolve(Config(model=model).updated(given))
            if config.algorithm == "dpo":
                raise InputError(
                    "DPO's accuracy is against the model that it began with. Name its run."
                )
        _check_measurable(config, given)
        parser = load_functions(config, ["parser"])["parser"]
        has_replies = not (config.plays or config.trains_retriever)
        examples = OfflineExamples(config, parser) if has_replies else None
        if found:
            return cls(config, _tasks_of_run(config, found[0], given, examples), examples, found[0])
        splits = load_splits(config, examples)
        return cls(with_reward_for(config, splits.reward), splits.held_out, examples, None)

    def take(self, *, with_sets: bool = True) -> tuple[Evaluation, list[Group]]:
        config, tasks, weights = self.config, self.tasks, {}
        roles = ["rollout", "reward", "parser", "load_model"]
        if self.examples:
            roles.append("loss")
        functions = load_functions(config, roles)
        source = describe_source(config.data.eval) if config.data.eval else describe_tasks(config)
        say(f"{source}: {len(tasks)} held-out tasks")
        if config.trains_retriever:
            return evaluate_retriever(ToolRetriever(config.model), config, tasks), []
        sets = {}
        if with_sets and config.eval.sets:
            trained = earlier_stages.trained_keys_of(config.model)
            sets = read_sets(config, functions["parser"], trained)
        if self.run and config.algorithm == "dpo":  # Its reference is the model that it began with.
            weights["policy"] = Path(config.model)
            config = config.updated({"model": self.run.settings()["model"]})
        with closing(Engine(config, functions, trainable=False, weights=weights)) as engine:
            say(describe_model(str(weights.get("policy", config.model)), engine.facts))
            if self.examples:
                replies = OfflineSource(self.examples, engine, functions["loss"])
                result, groups = replies.evaluate(functions["rollout"], tasks)
            else:
                result, groups = evaluate(engine.collector, functions["rollout"], tasks)
            of_sets = measures_of(evaluate_sets(sets, engine.collector, config))
        return replace(result, measured={**result.measured, **of_sets}), groups


def _check_measurable(config: Config, given: Mapping[str, Any]) -> None:
    unused = given.keys() & {"reward", "rollout"}
    if unused and (config.on_pairs or config.trains_retriever):
        raise InputError(f"{min(unused)} means nothing to algorithm={config.algorithm}. Remove it.")
    if config.trains_retriever and "model" in given.get("retriever", {}):
        raise InputError("The retriever to evaluate is the first argument. Remove retriever.model.")
    if config.algorithm == "reward_model":
        from callgrove.models.pretrained import is_classifier  # Imports torch.

        if not is_classifier(config.model):
            raise InputError(f"{config.model} is no reward model. Name one, or remove `algorithm`.")


def _tasks_of_run(
    config: Config, run: RunFolder, given: Mapping[str, Any], examples: OfflineExamples | None
) -> Sequence[Task]:
    before = earlier_stages.recorded_before(run)
    if given.get("data", {}).get("eval"):
        # The training file, if it is still there, serves to warn of overlap.
        if not all(Path(str(entry)).exists() for entry in entries(config.data.train)):
            config = config.updated({"data": {"train": None, "weights": None}})
        return load_splits(config, examples, before).held_out

    count = given.get("data", {}).get("held_out") and config.data.held_out
    stored = run.settings()["data"].get("held_out")
    splits = load_splits(config.updated({"data": {"held_out": stored}}), examples, before)
    if splits.digest != run.info()["data_hash"]:
        raise InputError(
            f"These are not the tasks that {run.path} began with, so it is not known which it "
            "was trained on. Name the tasks to evaluate on with data.eval=FILE."
        )
    if not splits.held_out or (count or 0) > len(splits.held_out):
        raise InputError(
            f"{run.path} held out {len(splits.held_out)} tasks and trained on the rest. Name other "
            "tasks to evaluate on with data.eval=FILE."
        )
    return splits.held_out[:count]
