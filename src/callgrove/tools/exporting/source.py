"""What is to be exported: the weights, how they were prompted, and what is known of their run."""

import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from callgrove.chat.messages import assistant_message
from callgrove.chat.template import ChatTemplate
from callgrove.config import Config
from callgrove.config.sections import Sampling
from callgrove.errors import InputError
from callgrove.models import adapter_files
from callgrove.models.chats import load_chat
from callgrove.models.revisions import for_transformers, split_revision
from callgrove.runs.checkpoints import locate_model, run_around, run_behind
from callgrove.runs.folder import RunFolder
from callgrove.tools.exporting.serving_template import PROBES, Conversation
from callgrove.training.setup.prepare import load_functions
from callgrove.training.setup.reopening import reopened

_EPISODES = 4
_USUAL_CONTEXT = 32768
"""Ollama sets memory aside for all of its context, and some models' would not fit a laptop."""


@dataclass(frozen=True)
class Source:
    weights: str
    template: ChatTemplate
    run: RunFolder | None
    loader: Any
    """The run's own `load_model`, if it had one."""
    is_adapter: bool

    @classmethod
    def of(cls, model: str, given: dict[str, Any], *, trust: bool) -> Self:
        # The saved tokenizer and image settings already hold what the run's config changed.
        weights, found = adapter_files.pinned(locate_model(model)), run_behind(model)
        run, config = found[0] if found else None, Config(model=weights)
        if run:
            stored = config.updated({"load_model": run.settings()["load_model"]})
            config = reopened(run, stored, given, trust=trust)
        else:
            config = config.updated(given)
        loader = load_functions(config, ["load_model"])["load_model"]
        template = load_chat(config)[0]
        is_adapter = adapter_files.is_adapter(weights)
        if is_adapter:  # Its files are copied, so they must be here.
            weights = str(adapter_files.adapter_folder(weights))
        return cls(weights, template, run, loader, is_adapter)

    @property
    def calls_as_python(self) -> bool:
        used_tools = any(tools for _, tools in self.conversations()[len(PROBES) :])
        return used_tools and not self.template.can.tools

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The settings of the run that trained it, with this policy's own base as `model`."""
        run = self.run or run_around(self.weights)
        settings, home = run.settings() if run else {}, Path(self.weights).parent
        own = settings.get("policies", {}).get(home.name) if home.parent.name == "policies" else {}
        return settings | {"model": own["model"]} if own and "model" in own else settings

    @cached_property
    def sampling(self) -> Sampling:
        return Sampling(**self.settings.get("sampling", {}))

    def context_length(self) -> int:
        """A number of tokens that holds the run's prompts and their replies."""
        longest = self.sampling.max_prompt_tokens or 0
        for episode in self.run.latest_episodes(sys.maxsize) if self.run else []:
            length = sum(len(t["added_ids"]) + len(t["sampled_ids"]) for t in episode["turns"])
            longest = max(longest, length)
        return max(_USUAL_CONTEXT, longest + self.sampling.max_tokens)

    def check_adapter(self) -> None:
        if not self.is_adapter:
            raise InputError(
                f"{self.weights} is a whole model: it was trained without lora.rank, or on top of "
                "another adapter. Use --format hf."
            )
        if adapter_files.is_adapter(str(adapter_files.base_of_adapter(self.weights))):
            raise InputError("peft cannot load an adapter that lies on another. Use --format hf.")

    def conversations(self) -> list[Conversation]:
        """The conversations that an export is checked on: fixed probes, and some of the run's."""
        episodes = self.run.latest_episodes(_EPISODES) if self.run else []
        turns = [episode["turns"][0] for episode in episodes if episode["turns"]]
        return PROBES + [
            ([*turn["added_messages"], assistant_message(turn["reply"]["text"])], turn["tools"])
            for turn in turns
            if not any("images" in message for message in turn["added_messages"])
        ]

    def base(self) -> str | None:
        """The model on the Hub that it began as, through any earlier runs."""
        return split_revision(origin)[0] if (origin := self._origin()) else None

    def _origin(self) -> str | None:
        """The name of the base model on the Hub, with its commit where that is known."""
        name = str(self.settings.get("model", self.weights))
        for _ in range(100):
            if not Path(name).exists():
                return None if Path(name).is_absolute() else name
            run = run_around(name)
            base = run.settings()["model"] if run else adapter_files.base_of_adapter(name)
            if not base:
                break
            name = base
        return None

    def facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"Algorithm": self.settings.get("algorithm")}
        facts["Base's commit"] = for_transformers(self._origin() or "")[1].get("revision")
        if bits := adapter_files.base_bits(self.weights):
            facts["Base in training"] = f"{bits}-bit, by bitsandbytes"
        if self.run is None:
            return facts
        checkpoint = Path(self.weights).parent.name.removeprefix("step-")
        is_final = Path(self.weights).parent == self.run.path.resolve()
        step = self.run.info()["steps"] if is_final else int(checkpoint)
        facts["Steps"], evaluations = step, self.run.evaluations()
        for label, at in (("before", 0), ("after", step)):
            if (found := evaluations.get(at)) and found.accuracy is not None:
                facts[f"Held-out accuracy {label}"] = f"{found.accuracy:.1%} of {found.tasks} tasks"
        return facts
