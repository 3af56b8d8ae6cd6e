"""Tiny SmolVLM and Qwen-VL models, and pictures for them."""

import io
import json

import families
import numpy as np
import support
import torch
import transformers
from PIL import Image

KINDS = ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl")
# It takes content only as parts, as SmolVLM's first template did.
PARTS_ONLY = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_SMOL += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def picture(seed, size=(32, 32)):
    pixels = np.random.default_rng(seed).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def as_bytes(image, kind="PNG", **options):
    image.save(saved := io.BytesIO(), kind, **options)
    return saved.getvalue()


def showing(text, *images):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [{"type": "text", "text": text}, *parts]}]


def build(kind, folder):
    tokenizer, settings, images = (_smol if kind in KINDS[:2] else _qwen)(kind)
    config = transformers.AutoConfig.for_model(kind, **settings)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return str(folder)


def text_settings(tokenizer, **more):
    config = support.network("llama", vocab_size=len(tokenizer)).config.to_dict()
    keys = ("size", "heads", "layers", "head_dim", "initializer_range", "embeddings", "token_id")
    return {k: v for k, v in config.items() if k.endswith(keys)} | more


def _smol(kind):
    tokenizer = support.tokenizer(PARTS_ONLY)
    tokenizer.add_tokens(_SMOL, special_tokens=True)
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "patch_size": 4}
    settings = {
        "text_config": text_settings(tokenizer, model_type="llama"),
        "vision_config": tower
        | {"num_attention_heads": 2, "image_size": 16, "initializer_range": 0.2},
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
        "scale_factor": 2,
        "pad_token_id": None,
    }
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    name = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[kind]
    return tokenizer, settings, {"image_processor_type": f"{name}ImageProcessor", **sizes}


def _qwen(kind):
    template = families.template("qwen3_vl")
    tokenizer = families.stand_in_tokenizer(template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = {"depth": 2, "num_heads": 2, "patch_size": 4, "hidden_size": 16}
    tower |= {"intermediate_size": 16, "out_hidden_size": 32, "initializer_range": 0.2}
    tower |= {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": {"window_size": 16, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    }[kind]
    ids = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    settings = {f"{key}_token_id": tokenizer.convert_tokens_to_ids(t) for key, t in ids.items()}
    settings |= {
        "text_config": text_settings(tokenizer, rope_parameters=rope),
        "vision_config": tower,
    }
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    return tokenizer, settings, images | {"min_pixels": 64, "max_pixels": 128 * 128}
