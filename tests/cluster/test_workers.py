"""The calls between controller and worker, and the pool's choices, on workers with no model."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from types import SimpleNamespace

import psutil
import pytest
from processes import wait_until
from workers import Echo

import callgrove as cg
from callgrove.cluster.learners import RankGroup
from callgrove.cluster.process import Process
from callgrove.cluster.shipping import Code
from callgrove.cluster.workers import Worker, call_all
from callgrove.protocols import Completion, Request
from callgrove.rollouts.background import Background


@pytest.fixture
def start():
    started = []

    def worker(index=0):
        started.append(new := Worker(f"Worker {index}", "here", Process({})))
        call_all([new], 60, "install", Code.here())
        call_all([new], 60, "hold", Echo, index)
        return new

    yield worker
    for one in started:
        one.kill()


@pytest.fixture
def pool(start):
    from callgrove.cluster.samplers import SamplerPool

    with Background(60) as background:

        def make(count, transfer=None, **options):
            workers = list(map(start, range(count)))
            made = SamplerPool(workers, start, transfer, background, **{"seconds": 60} | options)

            async def everything(requests):
                return await asyncio.gather(*map(made.generate, requests))

            def generate(*requests):
                return background.wait(background.start(everything(requests)), lambda: None)

            return made, workers, generate

        yield make


def request(group=0, ids=(1,)):
    return Request(ids, 1, 1.0, 0, group=group)


def test_a_call_that_hangs_is_named(start):
    with pytest.raises(cg.WorkerFailed, match="Worker 0 did not finish `run`"):
        call_all([start()], 0.2, "run", lambda: time.sleep(60))


def test_a_death_is_reported_with_its_last_words_and_before_its_effects(start):
    def fail():
        if Echo.index == 0:
            raise ConnectionError("its peer has gone")
        time.sleep(0.3)
        print("CUDA error: the real cause")
        os._exit(7)

    with pytest.raises(cg.WorkerFailed, match=r"(?s)Worker 1 died.*status 7.*the real cause"):
        call_all([start(0), start(1)], 60, "run", fail)


def test_ranks_do_not_wait_for_a_sampler_that_has_refused_the_weights(start):
    ranks, sampler = RankGroup([start(0)], 600), start(1)
    refusal = {sampler: sampler.call("run", lambda: 1 / 0)}
    with pytest.raises(cg.WorkerFailed, match=r"(?s)Worker 1 failed.*ZeroDivisionError"):
        ranks.all_with(refusal, "run", lambda: time.sleep(600), doing="sending")


def test_a_forked_child_of_a_killed_controller_keeps_no_worker_alive():
    script = """if True:
        import os, sys
        from callgrove.cluster.process import Process
        print(Process({})._child.pid, flush=True)
        sys.stdin.read() if os.fork() == 0 else os.kill(os.getpid(), 9)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as controller:
        worker = psutil.Process(int(controller.stdout.readline()))
        assert controller.wait() == -9
        wait_until(lambda: not worker.is_running() or worker.status() == "zombie", seconds=30)


def test_a_function_that_cannot_be_sent_is_explained(start):
    lock = threading.Lock()
    with pytest.raises(cg.InputError, match="cannot be sent to a worker"):
        start().call("run", lambda: lock)


def test_groups_are_spread_and_later_turns_follow_their_group(pool):
    _, _, generate = pool(2)
    first = generate(*(request(group) for group in (7, 7, 8, 8, 9, 9)))
    assert [completion.ids[0] for completion in first] == [0, 0, 1, 1, 0, 0]
    assert generate(request(8, ids=(1, 2, 3)))[0].ids[0] == 1


def test_on_shared_gpus_a_request_wakes_the_samplers_once_the_learner_has_made_room(pool):
    made = []
    samplers, (worker,), generate = pool(1, make_room=lambda: made.append(True))
    samplers.sleep()
    samplers.sleep()
    assert not made
    generate(request(), request())
    assert made == [True]
    assert worker.call("history").result() == ["release", "sleep", "wake", "generate", "generate"]


def test_a_sampler_that_keeps_its_old_weights_is_caught(pool):
    deaf = SimpleNamespace(deliver=lambda samplers, version: [samplers[0].call("history")])
    samplers, _, generate = pool(1, deaf)
    samplers.publish(1)
    with pytest.raises(cg.CallgroveError, match="version 0, after it was given 1"):
        generate(request())


def test_a_sampler_that_hangs_is_replaced(pool):
    _, (worker,), generate = pool(1, seconds=1)
    worker.call("stop_answering").result()
    assert generate(request())[0] == Completion((0,), (0.0,), (0,), "length")


def test_a_request_that_kills_every_sampler_ends_the_run(pool):
    _, _, generate = pool(1)
    with pytest.raises(cg.WorkerFailed, match="status 9"):
        generate(request(), request(ids=Echo.POISON))
