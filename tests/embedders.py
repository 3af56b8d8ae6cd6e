"""Tiny sentence-transformers folders, and a catalogue whose requests share no word with it."""

import json
from pathlib import Path

import support
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

VERBS = {"open": "unbar", "paint": "colour", "sell": "vend", "fix": "mend", "hide": "conceal"}
NOUNS = {"boat": "ship", "lamp": "light", "desk": "table", "coat": "jacket", "cup": "mug"}
TOOLS = [support.tool(f"{verb}_{noun}", f"{verb} a {noun}") for verb in VERBS for noun in NOUNS]
_WORDS = [*VERBS, *VERBS.values(), *NOUNS, *NOUNS.values(), *"a my please query passage _".split()]
_WORDS += map(str, range(300))
_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize", "Dense": "2_D"}


def row(*pairs):
    """A request, in other words, for the tool of each verb and noun."""
    request = " ".join(f"{VERBS[verb]} my {NOUNS[noun]}" for verb, noun in pairs)
    calls = [{"name": f"{verb}_{noun}", "arguments": {}} for verb, noun in pairs]
    return {"messages": support.ask(request), "answer": calls}


def save(folder, *, seed=0, modules=("Transformer", "Pooling", "Normalize"), **files):
    """`pooling`, `inputs` and `model` are the contents of the three files of settings."""
    vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *_WORDS])}
    core = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    marks = [("[CLS]", 2), ("[SEP]", 3)]
    core.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", special_tokens=marks)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), num_hidden_layers=1, max_position_embeddings=32, **sizes
    )
    torch.manual_seed(seed)
    transformers.BertModel(config).save_pretrained(folder)
    listed = [
        {"idx": n, "name": str(n), "path": _MODULES[m], "type": f"sentence_transformers.models.{m}"}
        for n, m in enumerate(modules)
    ]
    pooling = files.get("pooling", {"pooling_mode_mean_tokens": True})
    (Path(folder) / "1_Pooling").mkdir(exist_ok=True)
    for name, content in {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": 32, **pooling},
        "sentence_bert_config.json": files.get("inputs", {}),
        "config_sentence_transformers.json": files.get("model", {}),
    }.items():
        (Path(folder) / name).write_text(json.dumps(content))
    return str(folder)


def names(tools):
    return [tool["function"]["name"] for tool in tools]
