"""Settings that only some others make idle, and the runs and configs that have one already."""

import tomllib
from pathlib import Path

import pytest
import support
import tomli_w
from release.record_runs import HOME, STEPS, STOPPED_AT, moved

import callgrove as cg
from callgrove.config.files import RECIPES
from callgrove.config.overrides import parse_overrides
from callgrove.training.setup.combinations import check_combination
from callgrove.training.setup.resolving import as_config, with_presets


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lora.alpha=32", "lora.alpha=32 does nothing without lora.rank"),
        ("log.to=tensorboard log.project=mine", "without log.to=wandb"),
        ("algorithm=sft data=d.jsonl rollout=shortlist guidance=false", "plays no rollout"),
        ("algorithm=sft data=d.jsonl eval.every=0 eval.samples=2", "samples nothing"),
        ("algorithm=dpo data=d.jsonl limits.turns=3", "means nothing to algorithm=dpo"),
        ("optimizer=torch.optim:SGD optim.weight_decay=0.3", "is for the built-in optimiser"),
        ("data.system=Hello", "without data.train"),
        ("rollout=bandit data.encoding=cp1252", "without data.train"),
        ("data.train=d.jsonl data.eval=e.jsonl data.held_out=5", "data.eval names those"),
        ("limits.requests=2", "rollout=single_turn"),
        ("tree=false kept_tokens=512", "kept_tokens=512 does nothing"),
        ("sampler.engine=vllm sampling.cache_tokens=512", "built-in sampler"),
    ],
)
def test_it_is_refused_with_the_cause(words, cause):
    refused = support.callgrove("train", *words.split(), "--dry-run")
    assert refused.exit_code == 2
    assert cause in refused.stderr


@pytest.mark.parametrize(
    "words",
    [
        "--train out=run filter.no_signal=true filter.rounds=2",
        "--train out=run optim.warmup=0.1",
        "--train out=run cluster.rollout_workers=1",
        "--collect out=run shaping.kl=0.1",
        "reward=exact",
        "cluster.wait_seconds=5.0",
    ],
)
def test_a_server_refuses_what_it_would_not_use(words, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refused = support.callgrove("serve", tiny, *words.split())
    assert refused.exit_code == 2
    assert words.split()[-1] in refused.stderr


@pytest.mark.parametrize("more", [[], ["sampler.engine=vllm"]])
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_recipe_is_refused(recipe, more):
    config = as_config(recipe, parse_overrides(["data.train=d.jsonl", *more]))
    check_combination(with_presets(config, {}), own_loop=False)


def test_a_stored_run_that_has_one_still_works(tmp_path):
    home = tmp_path / "home"
    run = moved(Path(support.ROOT, "tests/release/format-1"), home, HOME, str(home)) / "whole"
    stored = tomllib.loads((file := run / "config.toml").read_text())
    stored["lora"] |= {"alpha": 8, "targets": ["q_proj"]}
    stored["log"]["project"], stored["cluster"]["wait_seconds"] = "mine", 5.0
    file.write_text(tomli_w.dumps(stored))
    assert support.document("eval", f"{run}@{STOPPED_AT}")["tasks"] == 1
    assert support.document("export", f"{run}@{STOPPED_AT}", "--out", tmp_path / "out")["kl"] < 1e-6
    with pytest.raises(cg.InputError, match=r"^log\.project=other does nothing[^\n]*$"):
        cg.train(out=run, resume=True, log={"project": "other"})
    assert cg.train(out=run, resume=True).steps == STEPS


def test_what_a_run_worked_out_is_not_held_against_its_config(settings):
    out = cg.train(settings, steps=1, tree=False).out
    more = {"out": out.with_name("again"), "data.eval": settings["data"]}
    assert cg.train(out / "config.toml", **more).eval_after is not None


def test_sft_without_evaluation_keeps_its_reward_for_a_later_one(given, tmp_path):
    more = {"reward": "exact", "sampling": {"max_tokens": 2}, "eval": {"every": 0}}
    out = cg.train(given, algorithm="sft", steps=1, **more).out
    tasks = support.write_lines(tmp_path / "new.jsonl", [{"prompt": "new", "answer": "a b c d"}])
    assert support.document("eval", out, f"data.eval={tasks}")["accuracy"] == 0
