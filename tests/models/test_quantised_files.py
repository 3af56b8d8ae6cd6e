"""Checkpoints that are published in FP8 or MXFP4."""

import json
import os

import pytest
import support
import torch
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer

import callgrove as cg
from callgrove.models.loading import ModelSpec, load_model
from callgrove.models.metadata import load_architecture
from callgrove.models.pretrained import is_dequantised, merge_adapter
from callgrove.models.saving import save_model

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def in_fp8(folder, **options):
    """Three blocks of rows, which two ranks cannot divide. Gives the values that are meant."""
    support.network("llama", **options).save_pretrained(folder)
    stored, meant = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if ".mlp." in name]:
        scales = 2.0 ** -torch.randint(4, [size // 16 for size in stored[name].shape])
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        stored[name] = (stored[name] / spread).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"], meant[name] = scales, stored[name].float() * spread
    rewrite(folder, stored, {"quant_method": "fp8", "weight_block_size": [16, 16]})
    return meant


def in_mxfp4(folder):
    sizes = {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 1}
    support.network("gpt_oss", **sizes).save_pretrained(folder)
    stored, meant = load_file(folder / "model.safetensors"), {}
    for name in [name for name in stored if ".experts." in name and name.endswith("_proj")]:
        experts, _, outputs = stored.pop(name).shape
        codes = torch.randint(16, (experts, outputs, 32))
        stored[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()[:, :, None]
        stored[f"{name}_scales"] = torch.full((experts, outputs, 1), 127 - 4, dtype=torch.uint8)
        meant[name] = FP4[codes].transpose(1, 2) / 16
    rewrite(folder, stored, {"quant_method": "mxfp4"})
    return meant


def rewrite(folder, stored, quantisation):
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


@pytest.mark.parametrize("write", [in_fp8, in_mxfp4])
def test_they_become_plain_weights_on_a_gpu_too(tmp_path, monkeypatch, write):
    meant = write(tmp_path / "in")
    for quantizer in (FineGrainedFP8HfQuantizer, Mxfp4HfQuantizer):
        # This check is what turns dequantising on where it finds no GPU.
        monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    config = cg.Config(model=str(tmp_path / "in"), precision="fp32")
    model = load_model(ModelSpec(config), trainable=True)
    assert meant
    for name, values in meant.items():
        assert torch.equal(model.trained[name].cpu(), values), name

    save_model(model, tmp_path / "out")
    assert not hasattr(load_architecture(str(tmp_path / "out")), "quantization_config")
    again = load_model(ModelSpec(config), trainable=True, checkpoint=tmp_path / "out")
    assert all(torch.equal(again.trained[name].cpu(), values) for name, values in meant.items())


@pytest.mark.slow
def test_blocks_that_two_ranks_cannot_divide_train_as_in_one_process(settings, tmp_path):
    tokenizer = support.tokenizer()
    in_fp8(tmp_path / "fp8", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "fp8")
    same = settings | {"model": str(tmp_path / "fp8"), "steps": 1}
    alone, sharded = (
        support.training_lines(cg.train(same, out=tmp_path / str(n), mesh={"shard": n}).out)[0]
        for n in (1, 2)
    )
    assert sharded["grad_norm"] == pytest.approx(alone["grad_norm"], rel=1e-3)


def test_a_plain_copy_keeps_what_a_server_builds_a_processor_from(tmp_path):
    in_fp8(source := tmp_path / "in")
    support.tokenizer().save_pretrained(source)
    (source / "processor_config.json").write_text("{}")
    merge_adapter(str(source), tmp_path / "out")
    assert not is_dequantised(str(tmp_path / "out"))
    assert {"processor_config.json", "tokenizer.json"} <= set(os.listdir(tmp_path / "out"))
