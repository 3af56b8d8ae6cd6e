"""Each format writes its files into a draft folder, reads them back, and compares."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from callgrove.errors import InputError, missing_extra
from callgrove.exporting import llama_cpp
from callgrove.exporting.agreement import checked_divergence, predictions
from callgrove.exporting.ollama import modelfile
from callgrove.exporting.serving_template import same_prompts, serving_tokenizer
from callgrove.exporting.source import Source
from callgrove.models import pretrained
from callgrove.models.adapter_files import ADAPTER_CONFIG, ADAPTER_FILE
from callgrove.models.memory import check_fits
from callgrove.models.notes import Notes

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_ELSEWHERE = "Export it on a machine with more."
_LONGEST = 1024
_log = logging.getLogger(__name__)


class Exporter:
    """Each method gives the KL divergence of what it wrote from the trained model."""

    def __init__(self, source: Source) -> None:
        self._source, self._template = source, source.template
        self._scalar, self._cases = source.is_classifier, source.conversations()
        self._tokenizer = serving_tokenizer(source.template)
        self._sequences = [self._template.transcript(*case)[-_LONGEST:] for case in self._cases]

    def hf(self, draft: Path, dtype: str) -> float:
        network, expected = self._merged(dtype)
        if not self._scalar:
            # The model's own defaults stay. Without its stop ids, a server would run past a reply.
            network.generation_config.eos_token_id = sorted(self._template.stop_ids)
        vars(network.config).pop("quantization_config", None)
        network.to(_TYPES[dtype]).save_pretrained(draft)
        del network
        Notes(score_scale=Notes.of(self._source.weights).score_scale).save(draft)
        self._add_tokenizer(draft)
        written = pretrained.load_network(str(draft), torch.float32, scalar=self._scalar)
        return checked_divergence(expected, predictions(written, self._sequences), dtype)

    def adapter(self, draft: Path, dtype: str) -> float:
        expected = self._merged(dtype)[1]
        for name in (ADAPTER_CONFIG, ADAPTER_FILE):
            shutil.copy(Path(self._source.weights, name), draft)
        Notes.of(self._source.weights).save(draft)
        self._add_tokenizer(draft)
        written = pretrained.load_adapted(str(draft), self._source.loader, scalar=self._scalar)
        return checked_divergence(expected, predictions(written, self._sequences), dtype)

    def gguf(self, file: Path, modelfile_path: Path, dtype: str) -> float:
        from callgrove.exporting import gguf_vocabulary, gguf_weights

        network, expected = self._merged(dtype)
        direct, stops = dtype in ("f16", "q8_0"), self._template.stop_ids
        first = file if direct else file.with_suffix(".f16")
        kind = dtype if direct else "f16"
        tokenizer = serving_tokenizer(self._template, for_llama_cpp=True)
        gguf_weights.write_gguf(first, network, tokenizer, stops, kind, file.stem)
        if not direct:
            llama_cpp.quantise(first, file, dtype)
            first.unlink()
        has_bos = gguf_vocabulary.begins_with_bos(tokenizer)
        modelfile_path.write_text(modelfile(self._template, file.name, has_bos=has_bos), "utf-8")
        self._compare_prompts(tokenizer)
        self._compare_ids(file)
        gguf_weights.read_into(network, file)
        return checked_divergence(expected, predictions(network, self._sequences), dtype)

    def check_gguf(self, dtype: str) -> None:
        """Before any weights are loaded."""
        try:
            from callgrove.exporting import gguf_vocabulary, gguf_weights
        except ImportError:
            raise missing_extra("Writing GGUF", "export") from None
        if self._scalar:
            raise InputError("A reward model cannot be written to GGUF. Use --format hf.")
        gguf_weights.check_writable(pretrained.load_architecture(self._source.weights))
        gguf_vocabulary.splitter_of(self._tokenizer)
        if dtype not in ("f16", "q8_0"):
            llama_cpp.quantiser()

    def _merged(self, dtype: str) -> tuple[Any, torch.Tensor]:
        """The whole network in fp32, and what it predicted before any merging."""
        weights, own = self._source.weights, self._source.loader
        check_fits(pretrained.load_architecture(weights), 4, torch.device("cpu"), None, _ELSEWHERE)
        if not self._source.is_adapter:
            network = pretrained.load_network(weights, torch.float32, own, scalar=self._scalar)
            if dtype != "fp32" and self._source.settings.get("precision") == "bf16":
                _round_as_in_training(network)
            return network, predictions(network, self._sequences)
        adapted = pretrained.load_adapted(weights, own, scalar=self._scalar)
        expected = predictions(adapted, self._sequences)
        return adapted.merge_and_unload(), expected

    def _add_tokenizer(self, draft: Path) -> None:
        self._template.save(draft)
        self._tokenizer.save_pretrained(draft)
        options = {"trust_remote_code": pretrained.allows_remote_code()}
        self._compare_prompts(transformers.AutoTokenizer.from_pretrained(draft, **options))

    def _compare_prompts(self, served: Any) -> None:
        self.prompts = {"checked": len(self._cases)}
        self.prompts["same"] = same_prompts(self._template, served, self._cases)

    def _compare_ids(self, file: Path) -> None:
        ours = self._sequences[-1]
        theirs = llama_cpp.ids_of(file, self._template.decode(ours))
        if theirs is not None and tuple(theirs) != ours:
            at = len(os.path.commonprefix([theirs, list(ours)]))  # noqa: RUF071
            _log.warning(
                "llama.cpp splits a prompt into other tokens than training did, from %s on.",
                json.dumps(self._template.decode(ours[at : at + 8])),
            )


def _round_as_in_training(network: Any) -> None:
    """A run in bf16 sampled and evaluated with these matrices, and only kept finer ones."""
    for module in (*network.base_model.modules(), network.get_output_embeddings()):
        if isinstance(module, torch.nn.Linear):
            module.weight.data.copy_(module.weight.data.bfloat16())
