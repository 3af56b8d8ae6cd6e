"""What checks/drills.py found with real kills and a really full disk, made quick."""

import errno
import json
import os
import shutil
import signal

import pytest
import support

import callgrove as cg
from callgrove.learning.learner import TorchLearner
from callgrove.run import report, storage
from callgrove.run.checkpoints import Checkpoints
from callgrove.run.folder import RunFolder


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
        monkeypatch.setattr(report, "say", raising(BrokenPipeError()))
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", raising(BrokenPipeError()))
            signal.raise_signal(signal.SIGTERM)
        return cg.losses.clipped(inputs)

    with pytest.raises(BrokenPipeError):
        cg.train(**settings, loss=loss)
    assert saved_step(settings) == 1
