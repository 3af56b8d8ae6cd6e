"""Random weights of a real size and a tokenizer, for where no model can be fetched."""

from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

SIZES = {  # Qwen2.5's: hidden, feed-forward, layers, heads, key-value heads.
    "tiny": (128, 256, 2, 2, 2),
    "0.5b": (896, 4864, 24, 14, 2),
    "1.5b": (1536, 8960, 28, 12, 2),
    "7b": (3584, 18944, 28, 28, 4),
    "hybrid": (512, 1792, 16, 4, 2),
}
HYBRID = {"head_dim": 128, "linear_num_key_heads": 4, "linear_num_value_heads": 4}
"""A Qwen3.5 of about 150M parameters. Three layers in four are gated delta nets."""
VOCABULARY = 151_936
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
SPECIAL_WORDS = ("<end>", "<unknown>", "user", "assistant")


def word_tokenizer(size: int = VOCABULARY) -> Any:
    """Its other words are the numbers from 0."""
    words = [*SPECIAL_WORDS, *map(str, range(size - len(SPECIAL_WORDS)))]
    vocabulary = {word: index for index, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unknown>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    )


def save_random_model(
    size: str, tokenizer: Any, folder: Path, vocabulary: int = VOCABULARY
) -> None:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip((*names, "num_key_value_heads"), SIZES[size], strict=True))
    # As a Llama, since transformers gives every Qwen model Qwen's own tokenizer.
    kind = partial(transformers.Qwen3_5TextConfig, **HYBRID) if size == "hybrid" else None
    config = (kind or transformers.LlamaConfig)(
        vocab_size=vocabulary,
        tie_word_embeddings=size != "7b",
        eos_token_id=tokenizer.eos_token_id,
        max_position_embeddings=32768,
        **shape,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.cpu().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    torch.cuda.empty_cache()
