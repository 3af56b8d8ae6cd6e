"""What checks/drills.py found with real kills and a really full disk, made quick."""

import errno
import json
import os
import shutil
import signal
import time

import pytest
import support

import callgrove as cg
from callgrove.engine.learning.learner import TorchLearner
from callgrove.runs import folder
from callgrove.runs.checkpoints import Checkpoints, locate_model
from callgrove.runs.folder import RunFolder
from callgrove.training import console
from callgrove.util import storage


def saved_step(settings):
    return Checkpoints(RunFolder(settings["out"])).latest().step


def raising(error):
    def fail(*arguments, **options):
        raise error

    return fail


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_a_crash_while_deleting_leaves_nothing_behind(settings, tmp_path, monkeypatch, algorithm):
    """A copy of the folder is what a kill at that moment would leave."""
    settings |= {"algorithm": algorithm, "eval": {"every": 0}}
    settings |= {"checkpoint": {"every": 1, "keep": 1, "keep_weights": 1}}
    copies, delete = [], shutil.rmtree

    def copying(path, **options):
        if os.path.exists(path) and settings["out"] in path.parents:
            copies.append(shutil.copytree(settings["out"], tmp_path / f"crash-{len(copies)}"))
        delete(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(storage.shutil, "rmtree", copying)
        whole = cg.train(**settings).out
    assert copies
    for copy in copies:
        cg.train(**settings | {"out": copy}, resume=True)
        assert support.weights(copy) == support.weights(whole)
        assert not list(copy.rglob("*.partial"))


def test_a_full_disk_is_named_whatever_error_reports_it(settings, monkeypatch):
    error = Exception(f"Error while serializing: {os.strerror(errno.ENOSPC)} (os error 28)")
    monkeypatch.setattr(TorchLearner, "save_optimizer", raising(error))
    with pytest.raises(OSError, match=r"Cannot write .*step-000003: No space.*--resume"):
        cg.train(**settings)


def test_a_full_disk_does_not_hide_the_error_that_ended_the_run(settings, monkeypatch):
    def fail(line):
        full = raising(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))
        monkeypatch.setattr(storage, "flush", full)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        cg.train(**settings, on_step=fail)


def test_a_stop_that_cannot_save_does_not_say_that_it_saved(settings, monkeypatch):
    monkeypatch.setattr(TorchLearner, "save_weights", raising(cg.WorkerFailed("Rank 1 died.")))
    with pytest.raises((cg.CallgroveError, KeyboardInterrupt), match="step 1 was not saved: Rank"):
        cg.train(**settings, on_step=lambda line: signal.raise_signal(signal.SIGTERM))
    assert json.loads((settings["out"] / "run.json").read_text())["status"] == "failed"


def test_a_signal_that_ends_the_reader_of_the_output_still_saves(settings, monkeypatch):
    def loss(inputs):
        monkeypatch.setattr(console, "say", raising(BrokenPipeError()))
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", raising(BrokenPipeError()))
            signal.raise_signal(signal.SIGTERM)
        return cg.losses.clipped(inputs)

    with pytest.raises(BrokenPipeError):
        cg.train(**settings, loss=loss)
    assert saved_step(settings) == 1


def test_a_crash_between_the_first_two_files_can_be_started_again(settings, monkeypatch):
    writes = [raising(KeyboardInterrupt()), storage.write_text]
    with monkeypatch.context() as patch:
        patch.setattr(folder, "write_text", lambda *arguments: writes.pop()(*arguments))
        with pytest.raises(KeyboardInterrupt):
            cg.train(**settings)
    assert cg.train(**settings, resume=RunFolder(settings["out"]).exists).steps == 3


def scored_by(accuracy, settings):
    async def rollout(task, ctx):
        await ctx.chat(task.messages)
        return None if ctx.training else accuracy(support.last_step(settings["out"]))

    return {"rollout": rollout}


def test_the_best_is_one_that_was_saved(settings, monkeypatch):
    def accuracy(step):
        if step == 2:
            monkeypatch.setattr(TorchLearner, "save_weights", raising(OSError()))
        return step == 2

    with pytest.raises(OSError):  # noqa: PT011
        cg.train(**settings, **scored_by(accuracy, settings), eval={"every": 1})
    assert locate_model(f"{settings['out']}@best").endswith("step-000001/model")


def test_a_stop_during_the_evaluation_that_ends_patience_adds_no_step(settings):
    sent = []

    def accuracy(step):
        if step == 2 and not sent:
            sent.append(os.kill(os.getpid(), signal.SIGTERM))
            time.sleep(0.5)
        return step == 1

    settings |= {"steps": 5, "eval": {"every": 1, "patience": 1}, **scored_by(accuracy, settings)}
    with pytest.raises(KeyboardInterrupt):
        cg.train(**settings)
    assert list(RunFolder(settings["out"]).evaluations()) == [0, 1]
    assert cg.train(**settings, resume=True).steps == 2
