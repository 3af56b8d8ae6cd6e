"""Jobs for GPUs, on the meta device and a fake process group."""

from pathlib import Path

import pytest
import real_shapes
import support
import torch
import transformers
import unusual_models

import callgrove as cg
from callgrove.cluster.colocation import cached_tokens, least_for_samplers, with_server_share
from callgrove.config.files import RECIPES, read_settings
from callgrove.models.memory.free_memory import Memory

SEVEN = "Qwen/Qwen2.5-7B-Instruct"
GPU_RECIPES = [name for name in RECIPES if "cluster" in read_settings(name)]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rehearse(*words, model=SEVEN, **changes):
    """With no tokenizer, so that every micro-batch is full."""
    real_shapes.save_config(model, "model", **changes)
    return support.document("rehearse", *words, "model=./model")


def shallow(*words, **changes):
    return rehearse(*words, num_hidden_layers=2, **changes)


def codes(document):
    return [finding["code"] for finding in document["findings"]]


def parts(document, role="learner"):
    return document["roles"][role]["parts_gb"]


def flag(document, name):
    words = document["commands"]["policy"]
    return words[words.index(name) + 1]


@pytest.mark.parametrize("recipe", GPU_RECIPES)
def test_every_gpu_recipe_is_on_the_tree_and_fits(recipe):
    assert len(GPU_RECIPES) >= 5
    config = cg.Config(**read_settings(recipe))
    hardware = ["--hardware", "24 GB"] if "1gpu" in recipe else []
    found = rehearse(recipe, *hardware, model=config.model)
    assert (found["path"], found["fits"], codes(found)) == ("tree", True, ["no_tokenizer"])
    assert found["roles"]["learner"]["peak_gb"] <= found["peak_gb"] < found["available_gb"]
    assert "vllm.entrypoints.cli.main" in found["commands"]["policy"]
    assert found["weights"]
    assert not torch.distributed.is_initialized()


def test_with_no_data_it_reads_the_built_in_task_and_writes_nothing(tiny):
    result = support.callgrove("rehearse", "qwen-7b-8gpu", f"model={tiny}", "out=run")
    assert result.exit_code == 0
    assert "replies of 48" in result.stdout
    assert "It fits" in result.stdout
    assert "No problem was found" in result.stdout
    assert not list(Path().iterdir())


def test_a_token_among_the_servers_flags_is_not_shown():
    found = shallow("sampler.engine=vllm", "sampler.args=--hf-token a-long-secret-123")
    assert "--hf-token" in found["commands"]["policy"]
    assert "a-long-secret-123" not in str(found)


def test_a_job_that_does_not_fit_is_still_a_result():
    found = shallow("--hardware", "16 GB")
    assert (found["fits"], codes(found)[0]) == (False, "does_not_fit")
    assert found["peak_gb"] > found["available_gb"]


def test_a_server_and_the_optimisers_state_share_a_gpu():
    """A 7B on two GPUs keeps 46 GB on each, so half of one is more than is left."""
    found = rehearse("mesh.shard=2", "sampler.engine=vllm")
    resting = parts(found)["weights"] + parts(found)["optimizer"]
    server = float(flag(found, "--gpu-memory-utilization")) * found["available_gb"]
    assert resting == pytest.approx(7.616 * 12 / 2, rel=0.01)
    assert found["fits"]
    assert 2 * 7.616 < server < 0.9 * found["available_gb"] - resting


def test_a_reward_model_on_the_first_gpu_is_left_its_room():
    words = "sampler.engine=vllm", "lora.rank=8", "micro_batch_tokens=1024"
    judge = real_shapes.save_config(SEVEN, "./judge", num_labels=1)
    alone, judged = shallow(*words), shallow(*words, f"reward={judge}")
    shares = [float(flag(one, "--gpu-memory-utilization")) for one in (alone, judged)]
    assert judged["fits"]
    assert (shares[0] - shares[1]) * alone["available_gb"] > 2 * 7.616
    assert "reward_model" not in shallow(*words, f"reward={judge}", "reward.device=cpu")["roles"]


def test_a_sampler_on_its_own_gpu_has_a_cache_that_fits_beside_its_weights():
    found = shallow(
        "mesh.shard=16", "sampler.gpus=1", "--hardware", "12 GB", num_key_value_heads=28
    )
    assert found["roles"]["sampler"]["peak_gb"] < 0.9 * found["available_gb"]


def test_episodes_of_unknown_length_fill_the_micro_batches_and_the_cache():
    Path("own.py").write_text("async def rollout(task, ctx):\n    await ctx.chat(task.messages)\n")
    support.tokenizer().save_pretrained("model")
    words = "tasks_per_step=1", "group_size=2", "eval.every=0", "micro_batch_tokens=8192"
    words += "lora.rank=8", "sampling.cache_tokens=65536"
    single, own = shallow(*words), shallow(*words, "rollout=own.py")
    assert codes(own) == ["turns_unknown"]
    assert parts(own)["activations"] > 2 * parts(single)["activations"]
    assert parts(own, "sampler")["cache"] == pytest.approx(65536 * 2 * 2 * 512 * 2 / 1e9, abs=0.01)


def test_a_mesh_that_does_not_fit_the_critic_is_refused():
    model = real_shapes.save_config(SEVEN, "./model", num_hidden_layers=2)
    critic = real_shapes.save_config(SEVEN, "./critic", num_hidden_layers=2, num_key_value_heads=2)
    words = f"model={model}", "algorithm=ppo", f"critic.model={critic}", "mesh.tensor=4"
    result = support.callgrove("rehearse", *words)
    assert (result.exit_code, "num_key_value_heads is 2" in result.stderr) == (2, True)


def test_a_loss_that_checks_its_values_does_not_stop_the_rehearsal():
    Path("own.py").write_text(
        "def loss(inputs):\n    assert not inputs.logprobs.isnan().any(), 'NaN'\n"
        "    return -inputs.logprobs\n"
    )
    found = shallow("loss=own.py", "micro_batch_tokens=4096", vocab_size=1024)
    assert found["fits"]
    assert "AssertionError: NaN" in found["findings"][0]["message"]


def test_latent_attention_is_rehearsed():
    sizes = {"num_hidden_layers": 1, "vocab_size": 1024}
    transformers.DeepseekV3Config(**sizes).save_pretrained("latent")
    assert support.document("rehearse", "model=./latent", "micro_batch_tokens=4096")["fits"]


def test_files_that_are_quantised_are_not_taken_for_plain_ones():
    fp8 = shallow("mesh.shard=2", quantization_config={"quant_method": "fp8"}, vocab_size=1024)
    assert "plain_copy" in codes(fp8)
    real_shapes.save_config(SEVEN, "awq", quantization_config={"quant_method": "awq"})
    result = support.callgrove("rehearse", "model=./awq")
    assert (result.exit_code, "quantised by awq" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    "share", ["sampler.memory_fraction=0.9", "sampler.args=--gpu-memory-utilization 0.9"]
)
def test_a_share_that_leaves_the_learner_no_room_does_not_fit(share):
    found = shallow("sampler.engine=vllm", share, "micro_batch_tokens=1024")
    assert not found["fits"]
    assert "is given 77 GB" in found["findings"][0]["message"]


def test_a_run_is_refused_if_the_least_server_would_leave_the_learner_no_margin():
    settings = {"mesh": {"shard": 2}, "sampler": {"engine": "vllm"}, "precision": "bf16"}
    config = cg.Config(model=real_shapes.save_config(SEVEN, "./model"), **settings)
    # Learner, weights in transit and server come to 69.7 GB.
    assert with_server_share(config, Memory(77e9, 77e9), None).sampler.memory_fraction == 0.25
    with pytest.raises(cg.InputError, match="A sampler needs"):
        with_server_share(config, Memory(72e9, 72e9), None)


def test_only_attention_layers_count_in_a_servers_cache():
    def tokens(kinds):
        model = real_shapes.save_config(SEVEN, "./model", layer_types=kinds * 7)
        return cached_tokens(cg.Config(model=model, precision="bf16"), 40e9)

    hybrid = tokens(["linear_attention"] * 3 + ["full_attention"])
    assert hybrid == pytest.approx(4 * tokens(["full_attention"] * 4), rel=0.01)


def test_a_sampler_needs_its_weights_as_it_holds_them_and_one_whole_episode():
    config = cg.Config(model=real_shapes.save_config(SEVEN, "./model"), precision="bf16")
    plain = least_for_samplers(config)
    rounded = least_for_samplers(config.updated({"lora.rank": 8, "lora.bits": 4}))
    assert plain - rounded == pytest.approx(1.5 * 6.53e9, rel=0.01)
    longer = config.updated({"sampling.max_tokens": config.sampling.max_tokens + 30000})
    assert least_for_samplers(longer) - plain == pytest.approx(30000 * 2 * 28 * 512 * 2)


def test_the_memory_follows_the_settings():
    base = ("micro_batch_tokens=8192", "kept_tokens=0")
    plain, billions = parts(shallow(*base)), 1.556
    sizes = {"weights": 4 * billions, "gradients": 4 * billions, "optimizer": 8 * billions}
    assert {name: plain[name] for name in sizes} == pytest.approx(sizes, rel=0.01)
    small = parts(shallow(*base, "optim.bits=8", "shaping.kl=0.1"))
    assert small["optimizer"] == pytest.approx(2 * billions, rel=0.01)
    assert small["reference"] == pytest.approx(2 * billions, rel=0.01)
    rounded = parts(shallow(*base, "lora.rank=16", "lora.bits=4"))
    assert rounded["weights"] == pytest.approx(2 * 1.09 + 4.5 / 8 * 0.466, rel=0.02)
    assert "optimizer" not in parts(shallow(*base, "mesh.offload=true"))


def test_activations_follow_the_tokens_and_not_their_square():
    def activations(tokens, *more):
        words = f"micro_batch_tokens={tokens}", "kept_tokens=0", "lora.rank=8", *more
        return parts(shallow(*words, vocab_size=1024))["activations"]

    assert 1.7 < activations(32768) / activations(16384) < 2.3
    assert activations(16384, "recompute=false") > 1.3 * activations(16384)


@pytest.mark.parametrize(
    "words",
    [
        ["mesh.pipeline=2", "mesh.context=2", "mesh.replicate=2"],
        ["algorithm=ppo", "critic.gpus=2", "reference.gpus=1", "shaping.kl=0.1", "sampler.gpus=1"],
        ["algorithm=dpo", "mesh.shard=2", "lora.rank=4"],
        ["algorithm=reward_model"],
        ["algorithm=self_distill", "mesh.tensor=2"],
        ["policies.user.trainable=false", "tree=false"],
    ],
)
def test_other_layouts_and_algorithms_are_rehearsed(words):
    found = shallow(*words, "micro_batch_tokens=4096", vocab_size=1024)
    assert found["fits"]
    assert parts(found)["activations"] > 0
    apart = {word.partition(".")[0] for word in words if ".gpus=" in word}
    assert apart <= found["roles"].keys()


def test_a_model_off_the_tree_is_a_finding():
    support.network("phi3", **unusual_models.LONGROPE).config.save_pretrained("phi")
    found = support.document("rehearse", "model=./phi")
    assert (found["path"], found["fits"]) == ("flat", True)
    assert "position encoding" in found["findings"][0]["message"]


@pytest.mark.parametrize("kind", unusual_models.ON_TREE)
def test_recurrent_layers_sinks_and_caps_are_rehearsed_on_the_tree(kind):
    options = unusual_models.ON_TREE[kind] | {"head_dim": 16}
    support.network(kind, **options).config.save_pretrained("model")
    found = support.document("rehearse", "model=./model", "mesh.shard=2", "sampling.max_tokens=8")
    assert (found["path"], found["fits"]) == ("tree", True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["mesh.tensor=8"], "does not divide evenly"),
        (["mesh.shard=8", "--hardware", "4 x H100"], "need 8 GPUs"),
        (["mesh.shard=8", "--hardware", "1 x H100"], "need 8 GPUs"),
        (["sampler.engine=vllm", "sampler.gpus=8", "sampler.tensor=8"], "Use one of 1, 2, 4."),
        (["mesh.shard=2", "staleness=1"], "GPUs of their own"),
    ],
)
def test_what_a_run_would_refuse_is_refused(words, message):
    result = support.callgrove("rehearse", f"model={real_shapes.save_config(SEVEN, './m')}", *words)
    assert result.exit_code == 2
    assert message in result.stderr
