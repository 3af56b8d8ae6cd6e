"""With `partial_rollouts`, slow groups go to later steps, and each task is still trained once."""

import asyncio
import random
from collections import Counter
from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import support

import callgrove as cg
from callgrove.engine.rollouts.collector import Batch
from callgrove.engine.rollouts.context import derive_seed
from callgrove.runs.checkpoints import Progress
from callgrove.training.setup import deploying
from callgrove.training.sources import RolloutSource
from callgrove.training.step_log import StepState


class Race:
    """Stands for the collector. Groups finish in the order of lengths that are drawn for them."""

    def __init__(self, draws):
        self.draws, self.lengths = draws, {}

    def start(self, rollout, tasks, name, places):
        groups = [Future() for _ in tasks]
        for group, task in zip(groups, tasks, strict=True):
            group.task, group.episodes, self.lengths[group] = task, (), self.draws.paretovariate(1)
        return Batch(groups, training=True)

    def finish(self, batch, poll):
        return batch.groups

    def first_finished(self, groups, count, due, poll):
        assert due <= count
        later = sorted(range(due, len(groups)), key=lambda number: self.lengths[groups[number]])
        return sorted([*range(due), *later[: count - due]])


@pytest.mark.parametrize("seed", range(40))
def test_no_task_is_lost_taken_twice_or_too_stale_whatever_the_lengths_and_resumes(seed):
    draws = random.Random(seed)
    size, steps, learner = draws.randint(1, 5), 20, SimpleNamespace(version=0)
    taken, source, progress = [], None, Progress()
    for _ in range(steps):
        if not source or draws.random() < 0.1:  # A resume, which may change both settings.
            free = {"staleness": draws.randint(0, 4), "partial_rollouts": draws.random() < 0.8}
            config = cg.Config(tasks_per_step=size, steps=steps, **free)
            parts = {"collector": Race(draws), "learners": {"policy": learner}}
            engine = SimpleNamespace(config=config, checking=nullcontext, **parts)
            setup = SimpleNamespace(tasks_at=lambda places, *_: [cg.Task(at, ()) for at in places])
            source = RolloutSource(engine, setup)
        step = StepState.after(progress, 0)
        for _ in range(1 if seed % 2 else draws.randint(1, 3)):  # As `filter.no_signal` asks.
            places = [group.task.id for group in source.next_groups(None, step, None)]
            assert len(places) == size
            taken += places
        assert learner.version - step.oldest_versions["policy"] <= config.staleness
        learner.version += 1
        progress = step.progress("{}")
    assert sorted(taken) == list(range(len(taken)))
    assert not source._started


def places_in(out):
    """For each step, the places in the order of the tasks that it trained on."""
    steps = []
    for file in sorted(out.glob("episodes/step-*")):
        names = (row["id"].split("/") for row in support.read_lines(file))
        steps.append(sorted({2 * (int(batch[:-2]) - 1) + int(place) for batch, place, _ in names}))
    return steps


def slow_first_task(settings, release):
    """One task's episodes wait between their two turns, until that file exists."""
    settings |= {"steps": 5, "staleness": 4, "partial_rollouts": True, "eval": {"every": 0}}
    settings |= {"data": {"train": settings["data"], "held_out": 0}, "checkpoint": {"every": 1}}

    async def rollout(task, ctx):
        reply = await ctx.chat(task.messages)
        while ctx.seed == derive_seed(0, "1.1", 0, task.id) and not release.exists():
            await asyncio.sleep(0.01)
        await ctx.chat([*task.messages, reply, *support.ask("More.")])

    return rollout


@pytest.fixture
def one_process(monkeypatch):
    """Workers take long to start. Without them, sampling pauses while the learner works."""
    monkeypatch.setattr(deploying, "needs_workers", lambda config: False)


def train(settings, rollout, on_step, **more):
    with cg.Run(settings, on_step=on_step, **more) as run:
        for groups in run.rollouts(rollout):
            run.update(run.advantages(groups))
            yield from groups


def check_carried(settings, release):
    def on_step(line):
        if line["step"] == 2:
            release.touch()

    groups = list(train(settings, slow_first_task(settings, release), on_step))
    steps, lines = places_in(settings["out"]), support.training_lines(settings["out"])
    assert 0 in steps[2]
    assert sorted(place for step in steps for place in step) == list(range(10))
    assert len({group.task.id for group in groups}) == 10
    assert [line["groups/carried"] > 0 for line in lines[:2]] == [True, True]
    assert lines[-1]["groups/carried"] == 0
    assert max(line["staleness/max"] for line in lines) <= 4
    for episode in groups[4].episodes:
        assert [set(turn.versions) for turn in episode.turns] == [{0}, {2}]
    return lines


def test_a_slow_group_goes_on_under_new_weights_and_is_trained_on(settings, tmp_path, one_process):
    check_carried(settings, tmp_path / "release")


@pytest.mark.slow
def test_it_does_so_on_workers_within_the_limit_and_under_the_guard(settings, tmp_path):
    settings |= {"cluster": {"rollout_workers": 1}, "limits": {"concurrent_episodes": 12}}
    lines = check_carried(settings, tmp_path / "release")
    assert all(line["logprob_gap/max"] < 1e-3 for line in lines)


@pytest.mark.parametrize("changes", [{}, {"staleness": 0}])
def test_a_resumed_run_samples_what_was_carried_again(settings, tmp_path, one_process, changes):
    def on_step(line):
        if line["step"] == 2:
            raise ZeroDivisionError

    rollout = slow_first_task(settings, release := tmp_path / "release")
    with pytest.raises(ZeroDivisionError):
        list(train(settings, rollout, on_step))
    assert 0 not in (place for step in places_in(settings["out"]) for place in step)
    release.touch()
    list(train(settings | changes, rollout, None, resume=True))
    counts = Counter(place for step in places_in(settings["out"]) for place in step)
    assert counts == dict.fromkeys(range(10), 1)


def test_it_is_refused_where_sampling_cannot_go_on_during_an_update(settings):
    with pytest.raises(cg.InputError, match=r"partial_rollouts=True .* sleeps .* staleness=2"):
        cg.Run(settings, partial_rollouts=True)
