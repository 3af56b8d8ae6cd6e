import pytest
import support
import torch
import unusual_models

from callgrove.models import probe
from callgrove.models.model import Model
from callgrove.models.probe import probe_head, switch_to_tree
from callgrove.protocols import Request

DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
STEPPED = {
    **DYNAMIC,
    "rope_type": "linear",
    "short_mscale": 1.0,
    "long_mscale": 1.5,
    "original_max_position_embeddings": 64,
}
HYBRID = {"layer_types": ["conv", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("llama", {"rope_parameters": DYNAMIC}, "depends on the sequence's length"),
        ("phimoe", {"rope_parameters": STEPPED}, "depends on the sequence's length"),
        ("lfm2", HYBRID, None),
        ("mamba", {"state_size": 4}, "its recurrent layers"),
        ("recurrent_gemma", {"block_types": ["recurrent", "attention"]}, ""),
        (
            "minimax",
            {"layer_types": ["linear_attention", "full_attention"]},
            "its recurrent layers",
        ),
        ("gemma2", {}, None),
        ("llama", {"sliding_window": 64}, "do not attend as its config says"),
        ("llama", {"logit_scale": 3.0}, "logits differ"),
        ("hrm_text", {"num_key_value_heads": 4}, "a layer more than once"),
        ("granite", {"logits_scaling": 4.0}, None),
        ("cohere", {"logit_scale": 0.25}, None),
        ("gpt2", {}, None),
    ],
)
def test_a_model_takes_the_path_that_is_right_for_it(kind, options, reason):
    model = Model(support.network(kind, **options))
    switch_to_tree(model)
    assert model.on_tree if reason is None else reason in model.flat_reason

    prompt = (1, 2, 3)
    (completion,) = support.generate(model, [Request(prompt, 5, 1.0, 0)])
    logits = support.network(kind, **options)(torch.tensor([prompt + completion.ids])).logits
    expected = logits[0, 2:-1].log_softmax(-1)[range(5), completion.ids].tolist()
    (scored,) = support.learner(model).compute_logprobs([support.turn(prompt, completion.ids)])
    assert completion.logprobs == pytest.approx(expected, abs=1e-4)
    assert scored == pytest.approx(expected, abs=1e-4)


def test_a_layer_that_ignores_its_state_is_caught_though_the_logits_are_close(monkeypatch):
    model = Model(support.network("qwen3_5_text", **unusual_models.ON_TREE["qwen3_5_text"]))
    monkeypatch.setattr(probe, "_close", lambda *_: True)
    monkeypatch.setattr(probe.Carried, "get_recurrent_state", lambda *_, **__: None)
    switch_to_tree(model)
    assert "cannot go on from a state" in model.flat_reason


class Normalised(torch.nn.Linear):
    def forward(self, hidden):
        return torch.nn.functional.linear(hidden, self.weight / self.weight.norm(dim=1)[:, None])


@pytest.mark.parametrize(
    "change",
    [
        lambda network: setattr(network.lm_head, "__class__", Normalised),
        lambda network: network.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits),
        lambda network: setattr(network, "lm_head", torch.nn.Sequential(network.lm_head)),
    ],
)
def test_a_head_that_is_more_than_a_linear_layer_is_called(change):
    model = Model(support.network("llama"))
    change(model.network)
    switch_to_tree(model)
    probe_head(model)
    assert "not a plain linear layer" in model.flat_reason
    assert not model.has_plain_head
