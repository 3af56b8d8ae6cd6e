"""Wire a model to a sampler and a learner. This is where a run first needs torch."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from callgrove.chat.customising import customise
from callgrove.chat.parsing import auto
from callgrove.chat.template import ChatTemplate
from callgrove.config import Config
from callgrove.learning.learner import TorchLearner
from callgrove.models import loading
from callgrove.protocols import Learner, Parser, Sampler
from callgrove.rollouts.background import Background
from callgrove.rollouts.collector import Collector
from callgrove.rollouts.context import Policy
from callgrove.sampling.sampler import BuiltinSampler


class Engine:
    """A loaded policy, and the means to run episodes on it."""

    def __init__(
        self,
        config: Config,
        functions: Mapping[str, Any],
        *,
        trainable: bool,
        weights: Path | None = None,
    ) -> None:
        self._config = config
        self.template, context_length = load_chat(config, functions["parser"])
        self._model = loading.load_model(config, trainable=trainable, checkpoint=weights)
        self._background = Background(config.limits.rollout_seconds)
        self.sampler: Sampler = BuiltinSampler(
            self._model, config.sampling.cache_tokens, self._background
        )
        policy = Policy(self.sampler, self.template, context_length)
        self.collector = Collector(policy, functions["reward"], config, self._background)

    @property
    def facts(self) -> dict[str, str | None]:
        return {
            "device": self._model.device.type,
            "precision": "fp32" if self._model.dtype == torch.float32 else "bf16",
            "path": "tree" if self._model.on_tree else "flat",
            "flat_reason": self._model.flat_reason,
        }

    @property
    def result_needs_merging(self) -> bool:
        """peft cannot load an adapter whose base is itself an adapter."""
        return self._model.adapter is not None and loading.is_adapter(self._config.model)

    def completed_config(self) -> Config:
        """The config with the values that depend on the model and the device filled in."""
        config = self._config
        # Larger models need smaller steps: 3e-5 at 135M parameters, down to the usual 1e-6.
        lr = min(max(4000 / self._model.network.num_parameters(), 1e-6), 1e-4)
        lr = float(f"{lr * (10 if config.lora.rank else 1):.0e}")
        budget = 4096 if config.recompute else 1024
        return config.updated(
            {
                "precision": self.facts["precision"],
                "optim": {"lr": config.optim.lr or lr},
                "micro_batch_tokens": config.micro_batch_tokens or budget,
            }
        )

    def make_learner(self) -> Learner:
        config = self.completed_config()
        assert config.micro_batch_tokens is not None
        load_initial = partial(loading.load_model, config, trainable=False)
        return TorchLearner(self._model, config.optim, config.micro_batch_tokens, load_initial)

    def close(self) -> None:
        self._background.shutdown()


def load_chat(config: Config, parser: Parser = auto) -> tuple[ChatTemplate, int | None]:
    """A model's chat template and context length, without its weights."""
    architecture = loading.load_architecture(config.model).get_text_config()
    customise(tokenizer := loading.load_tokenizer(config.model), config.chat)
    template = ChatTemplate(tokenizer, loading.load_end_ids(config.model), parser)
    return template, getattr(architecture, "max_position_embeddings", None)
