"""The limit on how many episodes run at once."""

import asyncio

import pytest
import scripted
import support

import callgrove as cg
from callgrove.engine.rollouts import worker
from callgrove.engine.rollouts.background import Background
from callgrove.engine.rollouts.collector import Collector
from callgrove.engine.rollouts.runtime import EpisodeRuntime
from callgrove.engine.rollouts.worker import RolloutWorker

TASKS = [cg.Task(str(n), tuple(support.ask(f"task {n}"))) for n in range(6)]


class Watched:
    """A rollout that notes how many others are running as each begins."""

    def __init__(self, seconds=lambda task: 0.002):
        self.running, self.seen, self.seconds = 0, [], seconds

    async def __call__(self, task, ctx):
        self.running += 1
        self.seen.append(self.running)
        await asyncio.sleep(self.seconds(task))
        await ctx.chat(task.messages)
        self.running -= 1


def collector_of(background, **settings):
    config = cg.Config(**settings)
    runtime = EpisodeRuntime(
        scripted.Actor(lambda _: "Hi"), {"policy": (scripted.TEMPLATE, 2048)}, config
    )
    worker = RolloutWorker(runtime, lambda task, episodes: [len(episodes)] * len(episodes))
    return Collector(worker, config, background)


@pytest.mark.parametrize(("limit", "most"), [(9, 8), (4, 4), (3, 3), (None, 54)])
def test_the_limit_holds_across_batches_and_evaluation_and_groups_stay_whole(limit, most):
    rollout = Watched(lambda task: 0.002 if limit else 0.2)
    settings = {"group_size": 3, "sampling.baseline": True, "limits.concurrent_episodes": limit}
    with Background(60) as background:
        collector = collector_of(background, **settings)
        ahead = [collector.start(rollout, TASKS, name) for name in ("1", "2")]
        evaluated = collector.collect(rollout, TASKS, batch=None)
        trained = [group for batch in ahead for group in collector.finish(batch, lambda _: None)]
    assert most <= max(rollout.seen) <= (limit or most)
    assert [group.rewards for group in trained] == [[4] * 3] * 12
    assert [group.rewards for group in evaluated] == [[1]] * 6


@pytest.mark.parametrize(("batch", "order"), [(None, "024135"), ("1", "012345")])
def test_an_evaluation_runs_tasks_with_equal_tools_together(batch, order):
    tools, begun = [support.tool(name) for name in "ab"], []
    tasks = [cg.Task(task.id, task.messages, (tools[n % 2],)) for n, task in enumerate(TASKS)]
    rollout = Watched(lambda task: begun.append(task.id) or 0)
    with Background(60) as background:
        collector = collector_of(background, group_size=2, limits={"concurrent_episodes": 2})
        groups = collector.collect(rollout, tasks, batch=batch)
    assert "".join(dict.fromkeys(begun)) == order
    assert [group.task for group in groups] == tasks


def test_waiting_for_a_slot_counts_against_no_deadline():
    limits = {"concurrent_episodes": 1, "rollout_seconds": 0.5, "unscored": 0}
    with Background(60) as background:
        collector = collector_of(background, group_size=16, limits=limits)
        groups = collector.collect(Watched(lambda task: 0.035), TASKS[:2], batch="1")
    assert [len(group.episodes) for group in groups] == [16, 16]


def test_a_batch_that_is_given_up_frees_its_slots():
    def interrupt(done):
        raise KeyboardInterrupt

    with Background(60) as background:
        collector = collector_of(background, group_size=2, limits={"concurrent_episodes": 2})
        with pytest.raises(KeyboardInterrupt):
            collector.collect(Watched(lambda task: 600), TASKS, batch="1", poll=interrupt)
        assert len(collector.collect(Watched(), TASKS, batch="2")) == 6


@pytest.mark.parametrize(("staleness", "seen"), [(0, [1, 2, 1, 2]), (1, [1, 2, 2, 2])])
def test_by_default_a_run_that_repeats_exactly_goes_in_waves(staleness, seen, monkeypatch):
    monkeypatch.setattr(worker, "_MIN_EPISODES", 2)
    monkeypatch.setattr(worker, "_EPISODES_PER_REPLICA", 1)
    rollout = Watched(lambda task: 0.5 if task.id == "0" else 0.001)
    with Background(60) as background:
        collector = collector_of(background, group_size=1, staleness=staleness)
        collector.collect(rollout, TASKS[:4], batch="1")
    assert rollout.seen == seen


@pytest.mark.parametrize(
    ("settings", "limit"),
    [
        ({}, 1024),
        ({"mesh.shard": 8}, 4096),
        ({"mesh.shard": 8, "sampler.gpus": 64, "sampler.tensor": 4}, 8192),
        ({"sampler.replicas": 3}, 1536),
    ],
)
def test_the_default_grows_with_the_samplers(settings, limit):
    assert worker.episode_limit(cg.Config(**settings)) == limit
