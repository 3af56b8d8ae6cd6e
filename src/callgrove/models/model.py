"""A loaded language model, and the two ways to run it: on a tree, or on one flat sequence."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from callgrove.tree.attention import Layout
from callgrove.tree.trie import Ids


def auto_class(architecture: Any) -> Any:
    """Some text models, such as Mistral Small 3.1, are published only inside a vision model."""
    kind = type(architecture)
    vision = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if vision and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@dataclass
class Model:
    network: Any
    """The transformers model. Any LoRA layers are inside it."""
    dtype: torch.dtype = torch.float32
    """The type that matrix products run in."""
    adapter: Any = None
    """peft's wrapper around `network`, when LoRA is on."""
    flat_reason: str | None = "the tree has not been switched on"
    """Why the model runs flat; None when it runs on the tree."""

    @property
    def on_tree(self) -> bool:
        return self.flat_reason is None

    @property
    def device(self) -> torch.device:
        return torch.device(self.network.device)

    def tree_hidden(self, tokens: Ids, positions: Ids, layout: Layout) -> Tensor:
        """The last hidden state of each node."""
        with self._precision():
            output = self.network.base_model(
                input_ids=self.tensor(tokens)[None],
                position_ids=self.tensor(positions)[None],
                use_cache=False,
                tree=layout,
            )
        hidden_ND: Tensor = output.last_hidden_state[0]
        return hidden_ND

    def head(self, hidden_ND: Tensor) -> Tensor:
        """Logits in fp32. The start-up probe checks them against the model's own."""
        config = self.network.config.get_text_config()
        with self._precision():
            logits_NV: Tensor = self.network.get_output_embeddings()(hidden_ND).float()
        if scale := getattr(config, "logit_scale", None):
            logits_NV = logits_NV * scale
        if divisor := getattr(config, "logits_scaling", None):
            logits_NV = logits_NV / divisor
        if cap := getattr(config, "final_logit_softcapping", None):
            logits_NV = torch.tanh(logits_NV / cap) * cap
        return logits_NV

    def flat_logits(self, tokens: Ids, last: int, **options: Any) -> tuple[Tensor, Any]:
        """The model's own forward on one sequence: its `last` rows of logits, and its cache."""
        with self._precision():
            output = self.network(
                input_ids=self.tensor(tokens)[None],
                logits_to_keep=last,
                **{"use_cache": False, **options},
            )
        return output.logits[0, -last:].float(), output.get("cache")

    @contextmanager
    def without_adapter(self) -> Iterator["Model"]:
        with self.adapter.disable_adapter():
            yield self

    def tensor(self, ids: Ids) -> Tensor:
        return torch.from_numpy(ids).to(self.device)

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16)
