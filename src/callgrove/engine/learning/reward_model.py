"""A Hugging Face sequence classifier as a reward. It reads text, with its own tokenizer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch

from callgrove.chat.template import ChatTemplate
from callgrove.config import Config
from callgrove.data.examples import scored_whole
from callgrove.engine.learning.learner import compute_outputs
from callgrove.errors import InputError, suggest
from callgrove.models import adapter_files, loading, metadata, pretrained
from callgrove.models.devices import pick_device, pick_dtype
from callgrove.models.notes import Notes
from callgrove.models.scalar_head import has_scalar_head
from callgrove.records import Episode, Task
from callgrove.rewards.unseen import note_unseen_images

_TOKENS_PER_PASS = 4096
_Encoded = dict[str, Sequence[int]]


@dataclass(frozen=True)
class Classifier:
    """A reward model's settings, which can be sent to workers. Each process loads it once."""

    model: str
    label: str | None
    reads: Literal["conversation", "reply"]
    normalise: bool
    device: str
    precision: str
    stamp: float = 0.0
    """The folder's modification time, which tells apart the models that it has held."""

    @classmethod
    def checked(cls, model: str, **settings: Any) -> "Classifier":
        if not pretrained.is_classifier(model):
            raise InputError(
                f"The reward {model} is not a sequence classifier, so its scores would be random. "
                f"Train one from it with algorithm=reward_model model={model}."
            )
        stamp = Path(model).stat().st_mtime if Path(model).is_dir() else 0.0
        classifier = cls(model, stamp=stamp, **settings)
        classifier._label_index()
        if classifier.normalise:
            _scale_of(model, metadata.load_architecture(model))
        return classifier

    def __call__(self, task: Task, episodes: Sequence[Episode]) -> list[float | InputError]:
        return self.load_model().score(episodes)

    def load_model(self) -> "_LoadedClassifier":
        """The loaded model, which stays in memory for as long as a caller holds it."""
        return _in_use.get(self) or _in_use.setdefault(self, _LoadedClassifier(self))

    def _label_index(self) -> int | None:
        """Which output is the reward, or None for a model with only one."""
        architecture = metadata.load_architecture(self.model)
        labels = {name: index for index, name in architecture.id2label.items()}
        if adapter_files.is_adapter(self.model) or len(labels) == 1:
            if self.label is not None:
                raise InputError(f"The reward {self.model} has one output. Remove its `label`.")
            return None
        if self.label not in labels:
            raise InputError(
                f"The reward {self.model} has several labels. Name the one to reward, as in "
                f"reward.label=NAME. {suggest(self.label or '', labels)}"
            )
        return int(labels[self.label])


class _LoadedClassifier:
    def __init__(self, settings: Classifier) -> None:
        name, self._reads = settings.model, settings.reads
        architecture, self._index = metadata.load_architecture(name), settings._label_index()
        self._tokenizer = metadata.load_tokenizer(name)
        chats = self._tokenizer.chat_template and settings.reads == "conversation"
        self._template = ChatTemplate(self._tokenizer) if chats else None
        self._mean, self._std = 0.0, 1.0
        if settings.normalise:
            self._mean, self._std = _scale_of(name, architecture)
        text = architecture.get_text_config()
        limits = [getattr(text, "max_position_embeddings", None), self._tokenizer.model_max_length]
        self._limit = min(filter(None, limits))
        self._run: Callable[[Sequence[_Encoded]], list[float]]
        if self._index is None and has_scalar_head(architecture):
            config = Config(model=name, device=settings.device, precision=settings.precision)
            model = loading.load_model(loading.ModelSpec(config, scalar=True), trainable=False)
            self._run = partial(_with_scalar_head, model, text.pad_token_id)
        else:
            device = pick_device(settings.device)
            network = pretrained.load_classifier(name, pick_dtype(settings.precision, device))
            self._run = partial(_one_by_one, network.to(device), self._index)

    def score(self, episodes: Sequence[Episode]) -> list[float | InputError]:
        """Each episode's reward, or an error for one that the model cannot read whole."""
        encoded = list(map(self._encode, episodes))
        scores = iter(self._run([one for one in encoded if isinstance(one, dict)]))
        return [
            (next(scores) - self._mean) / self._std if isinstance(one, dict) else one
            for one in encoded
        ]

    def _encode(self, episode: Episode) -> _Encoded | InputError:
        turn = episode.last_turn
        note_unseen_images(episode, "The reward model")
        encoded: _Encoded
        plain = {"split_special_tokens": True, "verbose": False}
        if self._template:
            texts = ({k: v for k, v in m.items() if k != "images"} for m in turn.messages)
            messages = [*texts, self._template.message(turn.reply)]
            encoded = {"input_ids": self._template.transcript(messages, turn.tools)}
        elif self._reads == "reply":
            encoded = dict(self._tokenizer(turn.reply.text, **plain))
        else:
            asked = "\n".join(message["content"] for message in turn.messages)
            encoded = dict(self._tokenizer(asked, turn.reply.text, **plain))
        if not 0 < (length := len(encoded["input_ids"])) <= self._limit:
            return InputError(
                f"The reward model reads from 1 to {self._limit} tokens, and this episode has "
                f"{length}. Lower sampling.max_tokens, or set reward.reads=reply."
            )
        return encoded


_in_use: WeakValueDictionary[Classifier, _LoadedClassifier] = WeakValueDictionary()


def _with_scalar_head(model: Any, pad_id: int | None, texts: Sequence[_Encoded]) -> list[float]:
    """Run the texts as a learner does, so that on the tree a group's prompt is computed once."""
    turns = [scored_whole(tuple(text["input_ids"]), pad_id) for text in texts]
    return [rows.item() for rows in compute_outputs(model, turns, _TOKENS_PER_PASS)]


@torch.no_grad()
def _one_by_one(network: Any, index: int | None, texts: Sequence[_Encoded]) -> list[float]:
    """Run each text alone, so that no padding makes its score depend on its neighbours."""
    independent = network.config.problem_type == "multi_label_classification"
    scores = []
    for text in texts:
        tensors = {key: torch.tensor([ids], device=network.device) for key, ids in text.items()}
        logits_L = network(**tensors).logits[0].float()
        chances_L = logits_L.sigmoid() if independent else logits_L.softmax(-1)
        scores.append(float(logits_L[0] if index is None else chances_L[index]))
    return scores


def _scale_of(name: str, architecture: Any) -> tuple[float, float]:
    # OpenRLHF writes the same two into the model's config.
    mean, std = Notes.of(name).score_scale or map(architecture.to_dict().get, ("mean", "std"))
    if not isinstance(mean, int | float) or not isinstance(std, int | float):
        raise InputError(
            f"The reward {name} has no stored mean and deviation, which the final model of a run "
            "with held-out pairs has. Remove `normalise`."
        )
    return mean, max(std, 1e-8)
