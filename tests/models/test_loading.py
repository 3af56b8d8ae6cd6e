import importlib
import json
import shutil
import sys

import pytest
import support
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import callgrove as cg
from callgrove.models import quantised
from callgrove.models.adapter_files import stack_adapters
from callgrove.models.chats import load_chat
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.pretrained import load_network


def test_a_model_too_large_for_the_machine_is_refused_before_loading(tmp_path):
    AutoConfig.for_model("llama", hidden_size=2**17, num_hidden_layers=8).save_pretrained(tmp_path)
    with pytest.raises(cg.InputError, match=r"needs at least \d+ GB.*lora\.rank"):
        load_model(ModelSpec(cg.Config(model=tmp_path)), trainable=True)


def test_a_missing_tokenizer_is_not_made_up(tiny, tmp_path):
    AutoConfig.from_pretrained(tiny).save_pretrained(tmp_path)
    with pytest.raises(cg.InputError, match="has no tokenizer"):
        load_chat(cg.Config(model=str(tmp_path)))


def test_missing_weights_are_not_filled_in_at_random(tiny, tmp_path):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    kept = {name: t.clone() for name, t in load_file(file).items() if name != "model.norm.weight"}
    save_file(kept, file)
    with pytest.raises(cg.InputError, match=r"no weights for model\.norm\.weight"):
        load_model(ModelSpec(cg.Config(model=file.parent)), trainable=True)


@pytest.mark.parametrize("target", ["vproj", "lm_head", "embed_tokens"])
def test_every_lora_target_must_be_a_layer_that_can_be_merged(tiny, target):
    config = cg.Config(model=tiny, lora={"rank": 2, "targets": ["q_proj", target]})
    with pytest.raises(cg.InputError, match=f"'{target}' is no layer"):
        load_model(ModelSpec(config), trainable=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "not a plain LoRA"),
        ({"alora_invocation_tokens": [1]}, "not a plain LoRA"),
        ({"base_model_name_or_path": "."}, "lies on no model"),
    ],
)
def test_an_adapter_that_would_load_as_another_is_refused(tmp_path, monkeypatch, settings, cause):
    monkeypatch.chdir(tmp_path)
    plain = {"peft_type": "LORA", "base_model_name_or_path": "a/b"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(plain | settings))
    with pytest.raises(cg.InputError, match=cause):
        stack_adapters(".", tmp_path / "out")


@pytest.mark.parametrize("own", [None, transformers.AutoModelForCausalLM.from_pretrained])
def test_no_kernel_is_fetched_for_a_model_on_a_gpu(tmp_path, monkeypatch, own):
    support.network("llama").save_pretrained(tmp_path)
    # On a CPU this finds nothing to fetch, so it is the call itself that must not be made.
    monkeypatch.setattr(
        transformers.modeling_utils, "kernelize", lambda *_, **__: pytest.fail("It was kernelised.")
    )
    assert not load_network(str(tmp_path), torch.float32, own).use_kernels


def test_bitsandbytes_is_given_no_way_to_fetch_a_kernel(tmp_path, monkeypatch):
    (tmp_path / "bitsandbytes.py").write_text(
        "try:\n    from kernels import get_kernel\nexcept ImportError:\n    get_kernel = None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)  # So that the real one is put back.
    del sys.modules["bitsandbytes"]
    assert quantised.bitsandbytes("This").get_kernel is None
    assert importlib.import_module("kernels").get_kernel
