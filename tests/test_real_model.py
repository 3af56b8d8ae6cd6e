"""The default model, with its own weights, tokenizer and template."""

import pytest
import support
import torch
from transformers import AutoModelForCausalLM

import callgrove as cg
from callgrove.envs import assistant
from callgrove.models.chats import load_chat
from callgrove.models.loading import ModelSpec, load_model
from callgrove.protocols import Request


def test_the_tree_samples_and_scores_as_transformers_does():
    config = cg.Config(device="cpu", precision="fp32")
    try:
        plain = AutoModelForCausalLM.from_pretrained(config.model, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{config.model} cannot be downloaded: {error}")
    model, (template, _) = load_model(ModelSpec(config), trainable=True), load_chat(config)
    assert model.on_tree
    tasks = assistant.tasks(held_out=True)[:2]
    prompts = [template.render(task.messages, task.tools).ids for task in tasks]
    done = support.generate(model, [Request(ids, 10, 0.0, 0, template.stop_ids) for ids in prompts])
    turns = [support.turn(ids, c.ids) for ids, c in zip(prompts, done, strict=True)]
    for ids, completion, scores in zip(
        prompts, done, support.learner(model).compute_logprobs(turns), strict=True
    ):
        mask = torch.ones(1, len(ids))
        expected = plain.generate(torch.tensor([ids]), attention_mask=mask, max_new_tokens=10)
        assert list(completion.ids) == expected[0, len(ids) :].tolist()
        assert completion.logprobs == pytest.approx(scores, abs=1e-3)
