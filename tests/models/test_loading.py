import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

import callgrove as cg
from callgrove.models.loading import Blueprint, load_model


def test_a_model_too_large_for_the_machine_is_refused_before_loading(tmp_path):
    AutoConfig.for_model("llama", hidden_size=2**17, num_hidden_layers=8).save_pretrained(tmp_path)
    with pytest.raises(cg.InputError, match=r"needs at least \d+ GB.*lora\.rank"):
        load_model(Blueprint(cg.Config(model=tmp_path)), trainable=True)


def test_missing_weights_are_not_filled_in_at_random(tiny, tmp_path):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    kept = {name: t.clone() for name, t in load_file(file).items() if name != "model.norm.weight"}
    save_file(kept, file)
    with pytest.raises(cg.InputError, match=r"no weights for model\.norm\.weight"):
        load_model(Blueprint(cg.Config(model=file.parent)), trainable=True)


@pytest.mark.parametrize("target", ["vproj", "lm_head", "embed_tokens"])
def test_every_lora_target_must_be_a_layer_that_can_be_merged(tiny, target):
    config = cg.Config(model=tiny, lora={"rank": 2, "targets": ["q_proj", target]})
    with pytest.raises(cg.InputError, match=f"'{target}' is no layer"):
        load_model(Blueprint(config), trainable=True)
