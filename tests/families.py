"""Tiny models of each family: its real architecture and chat template, and its control tokens.

The templates are those that `trl` ships. Mistral's vocabularies and templates are its own, from
`mistral-common`. The other vocabularies cannot be had offline, so they are small stand-ins.
"""

import re
import shutil
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import sentencepiece
import support
import transformers
from tokenizers import AddedToken, models
from transformers.tokenization_utils_base import generate_merges


def package(name):
    return Path(find_spec(name).origin).parent


@dataclass(frozen=True)
class Family:
    architecture: str
    template: str | None
    eos: str = "<|im_end|>"
    options: dict = field(default_factory=dict)
    thinks: str | None = None
    """The key of a message's thinking."""
    calls: int = 2
    """How many it makes at once. 0 stands for a template with no tools."""
    vocabulary: str | None = None
    shape: dict = field(default_factory=dict)


THINKS, NO_THINKING = "reasoning_content", {"enable_thinking": False}
EXPERTS = {"num_experts_per_tok": 2, "num_local_experts": 4}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
}
GEMMA_4 = {"hidden_size_per_layer_input": 8, "global_head_dim": 16, "sliding_window": 16}
GEMMA_4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}  # Its layers differ.
FAMILIES = {
    "qwen2.5": Family("qwen2", "qwen2_5"),
    "qwen3": Family("qwen3", "qwen3", thinks=THINKS),
    "qwen3-no-thinking": Family("qwen3", "qwen3", options=NO_THINKING),
    "qwen3.5": Family("qwen3_5_text", "qwen3_5_think", thinks=THINKS, shape=HYBRID),
    "qwen3-coder": Family(
        "qwen3_moe", "qwen3_coder", shape=EXPERTS | {"moe_intermediate_size": 16}
    ),
    "mistral-nemo": Family("mistral", None, vocabulary="tekken_240718.json"),
    "mistral-v0.3": Family(
        "mistral", None, vocabulary="mistral_instruct_tokenizer_240323.model.v3"
    ),
    "mistral-small": Family(
        "mistral", None, vocabulary="mistral_instruct_tokenizer_241114.model.v7"
    ),
    "mistral-args": Family("mistral3", "mistral_medium_3_5", "</s>"),
    "llama3.1": Family("llama", "llama3_1", "<|end_of_text|>", calls=1),
    "llama3.2": Family("llama", "llama3_2", "<|end_of_text|>", calls=1),
    "gemma2": Family("gemma2", "gemma", "<eos>", calls=0),
    "gemma3": Family("gemma3", "gemma3", "<eos>", calls=0, shape={"sliding_window": 16}),
    "gemma4": Family("gemma4_text", "gemma4_v5", "<eos>", thinks=THINKS, shape=GEMMA_4),
    "gpt-oss": Family("gpt_oss", "gptoss", "<|return|>", thinks="thinking", calls=1, shape=EXPERTS),
    "no-tools": Family("llama", "smollm2", calls=0),
}
SPECIAL = r'<\|[\w"]+\|?>|<\w+\|>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]'
ADDED = r"</?(?:think|tool_call|tool_response)>"


def template(name):
    return (package("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def stand_in_tokenizer(text, eos="<|im_end|>"):
    tokenizer = support.tokenizer(text)
    for pattern, special in ((SPECIAL, True), (ADDED, False)):
        found = sorted(set(re.findall(pattern, text)))
        tokenizer.add_tokens([AddedToken(t, special=special, normalized=False) for t in found])
    tokenizer.add_special_tokens({"eos_token": eos, "bos_token": "<s>"})
    return tokenizer


def vocabulary_file(family):
    return package("mistral_common") / "data" / family.vocabulary


def build(name, folder):
    """Write the family's model to a folder, as its makers publish it."""
    family = FAMILIES[name]
    if family.template:
        tokenizer = stand_in_tokenizer(template(family.template), family.eos)
    elif family.vocabulary.startswith("tekken"):
        shutil.copy(vocabulary_file(family), folder / "tekken.json")
        _network(family, 131072).save_pretrained(folder)
        return
    else:
        tokenizer = _sentencepiece_tokenizer(vocabulary_file(family), folder)
    tokenizer.save_pretrained(folder)
    _network(family, len(tokenizer)).save_pretrained(folder)


def _sentencepiece_tokenizer(file, folder):
    from mistral_common.integrations.chat_templates import chat_templates

    (source := folder / "source").mkdir()
    shutil.copy(file, source / "tokenizer.model")
    tokenizer = transformers.LlamaTokenizer.from_pretrained(source, legacy=False)
    # transformers orders the merges by id. Mistral's own tokenizer splits by the pieces' scores.
    model, ids = sentencepiece.SentencePieceProcessor(str(file)), tokenizer.get_vocab()
    merges = generate_merges(ids, {piece: model.get_score(number) for piece, number in ids.items()})
    tokenizer.backend_tokenizer.model = models.BPE(ids, merges, fuse_unk=True, byte_fallback=True)
    tokenizer.chat_template = chat_templates.convert_tokenizer_to_chat_template(file)
    return tokenizer


def _network(family, size):
    shape = {"vocab_size": size, "max_position_embeddings": 8192, **family.shape}
    if family.architecture == "gemma4_text":
        shape["vocab_size_per_layer_input"] = size
    if family.architecture not in ("gemma3", "mistral3"):
        return support.network(family.architecture, **shape)
    # These are published with a vision tower beside the language model.
    inner = {"gemma3": "gemma3_text", "mistral3": "mistral"}[family.architecture]
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
    tower |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    config = transformers.AutoConfig.for_model(
        family.architecture,
        text_config=support.network(inner, **shape).config,
        vision_config=tower,
        mm_tokens_per_image=4,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)
