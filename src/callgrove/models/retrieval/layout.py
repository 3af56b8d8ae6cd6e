"""Read the files in which sentence-transformers says how a network's outputs become an embedding.

Whatever they ask for is either honoured or refused.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from callgrove.errors import InputError
from callgrove.models.metadata import load_architecture
from callgrove.models.revisions import optional_file
from callgrove.util.storage import read_json

_MODULES, _INPUTS = "modules.json", "sentence_bert_config.json"
_MODEL = "config_sentence_transformers.json"
_POOLINGS = ("mean", "cls", "lasttoken", "max")
_POOLING_OF_FLAG = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_USUAL = {
    "model_type": "SentenceTransformer",
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
}
"""These keys are accepted with these values alone."""
_READ = ("max_seq_length", "do_lower_case", "prompts", "default_prompt_name", "similarity_fn_name")
_WITHOUT_EFFECT = ("__version__", "unpad_inputs")
_E5 = re.compile(r"intfloat/(multilingual-)?e5-(small|base|large)(-v2)?(@.+)?")
_E5_PROMPTS = {"query": "query: ", "passage": "passage: "}
"""These models need them, and only their model cards say so."""


@dataclass(frozen=True)
class Layout:
    pooling: str
    normalises: bool
    cosine: bool
    """Whether a similarity is the cosine of two embeddings, or else their dot product."""
    query_prompt: str
    tool_prompt: str
    max_tokens: int | None
    lower_case: bool
    files: Mapping[str, Any]
    """The JSON that it was read from, by each file's path in the model's folder."""

    @classmethod
    def of(cls, model: str) -> Self:
        if not optional_file(model, _MODULES):
            load_architecture(model)  # A model that is not there at all has its own message.
            raise _refusal(model, f"it has no {_MODULES}, so how it pools is not known")
        try:
            return cls._read(model)
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise _refusal(model, f"a file of its settings is damaged ({error!r})") from None

    @classmethod
    def _read(cls, model: str) -> Self:
        files = {name: _json(model, name) for name in (_MODULES, _INPUTS, _MODEL)}
        modules = files[_MODULES]
        kinds = [_kind(module["type"]) for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
            raise _refusal(model, f"its modules are {', '.join(kinds)}")
        if modules[0]["path"]:
            raise _refusal(model, "its network is not at the top of its folder")
        if not re.fullmatch(r"\w+", modules[1]["path"]):  # `save` writes there.
            raise _refusal(model, f"its {_MODULES} has a path that is not a plain folder name")
        pooling_file = f"{modules[1]['path']}/config.json"
        if not (pooling := _json(model, pooling_file)):
            raise _refusal(model, f"it has no {pooling_file}")

        settings = files[_INPUTS] | files[_MODEL]
        for key, value in settings.items():
            if value and key not in (*_READ, *_WITHOUT_EFFECT) and value != _USUAL.get(key):
                raise _refusal(model, f"it sets {key}={value!r}")
        if (similarity := settings.get("similarity_fn_name") or "cosine") not in ("cosine", "dot"):
            raise _refusal(model, f"its similarity is {similarity}")
        prompts = settings.get("prompts") or (_E5_PROMPTS if _E5.fullmatch(model) else {})
        usual = prompts[name] if (name := settings.get("default_prompt_name")) else ""
        query = prompts.get("query") or usual
        tool = next(filter(None, map(prompts.get, ("document", "passage", "corpus"))), usual)
        if (query or tool) and not pooling.get("include_prompt", True):
            raise _refusal(model, "it leaves its prompts out of the pooling")
        return cls(
            pooling=_pooling(model, pooling),
            normalises="Normalize" in kinds,
            cosine=similarity == "cosine",
            query_prompt=query,
            tool_prompt=tool,
            max_tokens=int(settings.get("max_seq_length") or 0) or None,
            lower_case=bool(settings.get("do_lower_case")),
            files=files | {pooling_file: pooling},
        )

    def save(self, folder: Path) -> None:
        # `encode_query` and `encode_document` look for the prompts under these two names.
        used = {"query": self.query_prompt, "document": self.tool_prompt}
        prompts = (self.files[_MODEL].get("prompts") or {}) | used
        files = {**self.files, _MODEL: self.files[_MODEL] | {"prompts": prompts}}
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2))


def _json(model: str, name: str) -> Any:
    file = optional_file(model, name)
    return read_json(file) if file else {}


def _kind(module: str) -> str:
    """A class of another package keeps its whole name, so it is not taken for a known one."""
    return module.rpartition(".")[2] if module.startswith("sentence_transformers.") else module


def _pooling(model: str, settings: Mapping[str, Any]) -> str:
    """Older files have a flag for each mode, and newer ones name it."""
    flags = [key for key, value in settings.items() if key.startswith("pooling_mode_") and value]
    flagged = [flag.removeprefix("pooling_mode_") for flag in flags]
    named = settings.get("pooling_mode") or [_POOLING_OF_FLAG.get(one, one) for one in flagged]
    mode = (named if isinstance(named, str) else " and ".join(named)) or "mean"
    if mode not in _POOLINGS:
        raise _refusal(model, f"it pools by {mode}")
    return mode


def _refusal(model: str, cause: str) -> InputError:
    return InputError(
        f"{model} cannot be the retriever: {cause}. Name a sentence-transformers model that is a "
        f"transformer, one pooling ({', '.join(_POOLINGS)}) and perhaps a normalisation."
    )
