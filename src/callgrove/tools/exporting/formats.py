"""Each format writes its files into a draft folder, reads them back, and compares.

Training samples from the whole vocabulary, with no penalty and no cut-off. Every server has
cut-offs of its own by default, so each format turns them off by name.
"""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from callgrove.errors import InputError, missing_extra
from callgrove.models import metadata, pretrained
from callgrove.models.adapter_files import ADAPTER_CONFIG, ADAPTER_FILE
from callgrove.models.memory.budgets import check_fits
from callgrove.models.notes import Notes
from callgrove.runs.checkpoints import run_around
from callgrove.tools.exporting import llama_cpp
from callgrove.tools.exporting.agreement import Agreement, divergence, predictions
from callgrove.tools.exporting.ollama import modelfile
from callgrove.tools.exporting.serving_template import same_prompts, serving_tokenizer
from callgrove.tools.exporting.source import Source
from callgrove.training.setup.fingerprints import check_unchanged

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
_LONGEST = 1024
_log = logging.getLogger(__name__)


class Exporter:
    """Each format's method says how well what it wrote agrees with the trained model."""

    def __init__(self, source: Source) -> None:
        self._source, self._template = source, source.template
        self._scalar, self._cases = pretrained.is_classifier(source.weights), source.conversations()
        self._tokenizer = serving_tokenizer(source.template)
        self._sequences = [self._template.transcript(*case)[-_LONGEST:] for case in self._cases]
        self._temperature = source.sampling.temperature

    def hf(self, draft: Path, dtype: str) -> Agreement:
        network, expected, base_kl = self._merged(dtype)
        if not self._scalar:
            network.generation_config = self._generation_config()
        vars(network.config).pop("quantization_config", None)
        network.to(_TYPES[dtype]).save_pretrained(draft)
        del network
        _restore_layer_types(draft / "config.json")
        Notes(score_scale=Notes.of(self._source.weights).score_scale).save(draft)
        self._add_tokenizer(draft)
        written = pretrained.load_network(str(draft), torch.float32, scalar=self._scalar)
        return Agreement(dtype, divergence(expected, self._predictions(written)), base_kl)

    def adapter(self, draft: Path, dtype: str) -> Agreement:
        expected, base_kl = self._merged(dtype)[1:]
        for name in (ADAPTER_CONFIG, ADAPTER_FILE):
            shutil.copy(Path(self._source.weights, name), draft)
        Notes.of(self._source.weights).save(draft)
        if not self._scalar:
            self._generation_config().save_pretrained(draft)
        self._add_tokenizer(draft)
        written = pretrained.load_adapted(str(draft), self._source.loader, scalar=self._scalar)
        return Agreement(dtype, divergence(expected, self._predictions(written)), base_kl)

    def gguf(self, file: Path, modelfile_path: Path, dtype: str | None) -> Agreement:
        """With no `dtype`, it writes f16 if that keeps the update, and otherwise fp32."""
        from callgrove.tools.exporting import gguf_vocabulary, gguf_weights

        tokenizer = serving_tokenizer(self._template, for_llama_cpp=True)
        architecture = metadata.load_architecture(self._source.weights)
        network, expected, base_kl = self._merged(dtype)
        if dtype:
            candidates = [dtype]
        elif base_kl is None and architecture.dtype == torch.float32:
            candidates = ["fp32"]  # As training writes them. The update's size is not known.
        else:
            # For q8_0, llama.cpp rounds the activations too, which our check of weights cannot see.
            candidates = ["f16", "fp32"]
        stop_ids = self._template.stop_ids
        for candidate in candidates:
            gguf_weights.write_gguf(
                file, network, tokenizer, stop_ids, self._temperature, candidate
            )
            gguf_weights.read_into(network, file)
            found = Agreement(candidate, divergence(expected, self._predictions(network)), base_kl)
            if found.is_close or candidate == candidates[-1]:
                break
            del network  # It now holds the rounded weights.
            network = self._load(self._source.weights)
        context = min(self._source.context_length(), gguf_weights.context_length(network.config))
        has_bos = gguf_vocabulary.begins_with_bos(tokenizer)
        text = modelfile(
            self._template,
            file.name,
            has_bos=has_bos,
            temperature=self._temperature,
            context=context,
        )
        modelfile_path.write_text(text, "utf-8")
        self._compare_prompts(tokenizer)
        self._compare_ids(file)
        return found

    def check_gguf(self, dtype: str | None) -> None:
        """Check that the model can be written as GGUF, before any weights are loaded."""
        try:
            from callgrove.tools.exporting import gguf_vocabulary, gguf_weights
        except ImportError:
            raise missing_extra("Writing GGUF", "export") from None
        if self._scalar:
            raise InputError("A reward model cannot be written to GGUF. Use --format hf.")
        gguf_weights.check_writable(metadata.load_architecture(self._source.weights))
        gguf_vocabulary.pre_tokenizer_of(self._tokenizer)
        if dtype and dtype not in gguf_weights.DTYPES:
            llama_cpp.quantiser()

    def _merged(self, dtype: str | None) -> tuple[Any, torch.Tensor, float | None]:
        """The whole network in fp32, its predictions before merging, and the base's divergence."""
        source = self._source
        architecture = metadata.load_architecture(source.weights)
        check_fits(architecture, 4, torch.device("cpu"), None, "Export it on a machine with more.")
        if source.is_adapter:
            adapted = pretrained.load_adapted(source.weights, source.loader, scalar=self._scalar)
            expected = self._predictions(adapted)
            with adapted.disable_adapter():
                base_kl = divergence(expected, self._predictions(adapted))
            return adapted.merge_and_unload(), expected, base_kl
        as_sampled = dtype == "bf16" and source.settings.get("precision") == "bf16"
        # The base comes first, so that only one network is in memory at a time.
        before = self._predictions_of_base(as_sampled)
        network = self._load(source.weights, as_sampled)
        expected = self._predictions(network)
        return network, expected, None if before is None else divergence(expected, before)

    def _predictions_of_base(self, as_sampled: bool) -> torch.Tensor | None:
        if not (run := self._source.run or run_around(self._source.weights)):
            return None
        name = self._source.settings["model"]
        try:
            check_unchanged(run, [name])
            base = self._load(name, as_sampled)
        except InputError as error:  # A whole model is of use without it.
            _log.warning("The export cannot be compared with the run's base. %s", error)
            return None
        return self._predictions(base)

    def _load(self, name: str, as_sampled: bool = False) -> Any:
        own = self._source.loader
        network = pretrained.load_network(name, torch.float32, own, scalar=self._scalar)
        if as_sampled:
            _round_as_in_training(network)
        return network

    def _predictions(self, network: Any) -> torch.Tensor:
        return predictions(network, self._sequences)

    def _generation_config(self) -> Any:
        """The base's generation config is not copied, since training used none of its defaults."""
        tokenizer = self._template.tokenizer
        return transformers.GenerationConfig(
            do_sample=True,
            temperature=self._temperature,
            top_k=0,
            top_p=1.0,
            repetition_penalty=1.0,
            bos_token_id=tokenizer.bos_token_id,
            pad_token_id=tokenizer.pad_token_id,
            # Without its stop ids, a server would run past a reply.
            eos_token_id=sorted(self._template.stop_ids),
        )

    def _add_tokenizer(self, draft: Path) -> None:
        self._template.save(draft)
        self._tokenizer.save_pretrained(draft)
        options = {"trust_remote_code": metadata.allows_remote_code()}
        self._compare_prompts(transformers.AutoTokenizer.from_pretrained(draft, **options))

    def _compare_prompts(self, served: Any) -> None:
        self.prompts = {"checked": len(self._cases)}
        self.prompts["same"] = same_prompts(self._template, served, self._cases)

    def _compare_ids(self, file: Path) -> None:
        # A run's reply is left out: as a message's text, its control tokens are spelled out.
        messages, tools = self._cases[-1]
        for ours in (self._sequences[0], self._template.transcript(messages[:-1], tools)):
            theirs = llama_cpp.ids_of(file, self._template.decode(ours))
            if theirs is not None and tuple(theirs) != ours:
                at = len(os.path.commonprefix([theirs, list(ours)]))  # noqa: RUF071
                _log.warning(
                    "llama.cpp splits a prompt into other tokens than training did, from %s on.",
                    json.dumps(self._template.decode(ours[at : at + 8])),
                )


def _restore_layer_types(file: Path) -> None:
    """transformers renames Granite 4's layers as it loads them, and reads either spelling.

    llama.cpp's converter knows only the published one, and takes any other layer for Mamba's.
    """
    config = json.loads(file.read_bytes())
    if config["model_type"] == "granitemoehybrid":
        published = {"full_attention": "attention", "linear_attention": "mamba"}
        config["layer_types"] = [published[kind] for kind in config["layer_types"]]
        file.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def _round_as_in_training(network: Any) -> None:
    """Round the matrices to bf16, as a bf16 run did to sample, though it saved them in fp32."""
    for module in (*network.base_model.modules(), network.get_output_embeddings()):
        if isinstance(module, torch.nn.Linear):
            module.weight.data.copy_(module.weight.data.bfloat16())
