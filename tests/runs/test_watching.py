import json
import threading
from contextlib import contextmanager

import pytest
import support

import callgrove as cg
from callgrove.runs import loggers
from callgrove.runs.folder import RunFolder
from callgrove.training.updater import schedule


def logged(out, key):
    return {
        line["step"]: line[key] for line in support.read_lines(out / "metrics.jsonl") if key in line
    }


def test_tensorboards_reader_has_the_values_across_a_resume(settings):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = cg.train(settings, log={"to": "tensorboard"}).out
    cg.train(out=out, resume=True, trust=True, steps=5)
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    for key in ("reward/mean", "grad_norm", "eval/reward"):
        assert {e.step: e.value for e in events.Scalars(key)} == pytest.approx(logged(out, key))
    assert len(events.Scalars("loss")) == 5


def test_wandb_has_them_offline(settings, tmp_path, monkeypatch):
    variables = {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CONFIG_DIR": tmp_path,
        "CACHE_DIR": tmp_path,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    out = cg.train(settings, log={"to": "wandb", "project": "mine"}).out
    wandb.teardown()
    (file,) = out.glob("wandb/offline-run-*/*.wandb")
    # After a header, each record has a checksum, a length and a kind. These fit in one block.
    data, place, records = file.read_bytes(), 7, []
    while place < len(data):
        end = place + 7 + int.from_bytes(data[place + 4 : place + 6], "little")
        records.append(Record.FromString(data[place + 7 : end]))
        place = end
    lines = [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item}
        for r in records
    ]
    for key in ("reward/mean", "eval/reward"):
        assert {line["step"]: line[key] for line in lines if key in line} == logged(out, key)
    assert "mine" in {record.run.project for record in records}


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        ("raises", "failed, and has stopped: full"),
        ("hangs", "does not answer"),
        ("is absent", "extra"),
    ],
)
def test_no_logger_can_stop_training(settings, monkeypatch, caplog, fault, warning):
    released = threading.Event()

    def write(step, numbers):
        if fault == "raises":
            raise OSError("full")
        released.wait()

    monkeypatch.setitem(loggers.OPENERS, "wandb", contextmanager(lambda *_: (yield write)))
    monkeypatch.setattr(loggers, "CLOSING_SECONDS", 0.2)
    monkeypatch.setattr(loggers, "find_spec", lambda name: None if fault == "is absent" else name)
    assert cg.train(settings, log={"to": "wandb"}).steps == 3
    released.set()
    assert warning in caplog.text


def test_a_run_stops_early_and_keeps_its_best(settings):
    def reward(task, episode):
        step = support.last_step(settings["out"])
        is_greedy = episode.turns[0].temperature == 0
        return [0, 1, 3, 2, 3, 1, 9][step] if is_greedy else support.even_ids(task, episode)

    more = {"reward": reward, "checkpoint": {"every": 1, "keep": 1}}
    result = cg.train(settings, steps=6, eval={"every": 1, "patience": 3}, **more)
    assert (result.steps, RunFolder(result.out).best_step()) == (5, 2)
    assert sorted(path.name for path in result.out.glob("checkpoints/*")) == [
        "step-000002",
        "step-000005",
    ]
    assert cg.train(out=result.out, resume=True, trust=True, **more).steps == 5
    assert (
        cg.train(out=result.out, resume=True, trust=True, eval={"patience": 9}, **more).steps == 6
    )


def test_patience_needs_a_schedule(settings):
    with pytest.raises(cg.InputError, match=r"Set eval\.every too"):
        cg.train(settings, eval={"patience": 2})


def test_passes_give_the_steps_and_a_share_gives_the_warm_up(settings):
    del settings["steps"]
    assert cg.train(settings, tasks_per_step=8, **{"data.passes": 1.5}).steps == 4  # Of 18 tasks.
    config = cg.Config(steps=10, optim={"schedule": "linear", "warmup": 0.15, "floor": 0.2})
    assert [schedule(config, step) for step in (1, 2, 3, 10)] == pytest.approx(
        [1 / 3, 2 / 3, 1, 0.3]
    )


@pytest.mark.parametrize("algorithm", ["grpo", "ppo"])
def test_stored_episodes_have_the_advantages_that_were_learned_from(settings, algorithm):
    with cg.Run(settings, algorithm=algorithm, steps=1, shaping={"kl": 0.1}) as run:
        for groups in run.rollouts():
            run.update(examples := run.advantages(groups))
    stored = RunFolder(settings["out"]).episodes("step", 1)
    for row, example in zip(stored, examples, strict=True):
        own = row["turns"][0]["advantages"]
        assert own * (example.tokens // len(own)) == pytest.approx(example.advantages, rel=1e-4)
