"""Tiny Voxtral and Qwen2-Audio models, whose window is one second, and sounds for them."""

import base64
import io
import json

import families
import numpy as np
import soundfile
import torch
import transformers
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from seeing import text_settings

KINDS = ("voxtral", "qwen2_audio")
RATE, MELS = 16_000, 16


def samples(seed, seconds=0.4, rate=RATE):
    """A chord, on the grid of 16 bits so that a file holds it exactly."""
    pitches = np.random.default_rng(seed).uniform(200, 3000, (3, 1))
    wave = np.sin(2 * np.pi * pitches * np.arange(int(seconds * rate)) / rate).mean(0)
    return (np.round(wave * 2**14) / 2**15).astype(np.float32)


def as_bytes(wave, rate=RATE, kind="WAV"):
    soundfile.write(saved := io.BytesIO(), wave, rate, format=kind)
    return saved.getvalue()


def as_base64(wave):
    return base64.b64encode(as_bytes(wave)).decode()


def saying(text, *waves):
    sounds = [{"data": as_base64(wave), "format": "wav"} for wave in waves]
    parts = [{"type": "input_audio", "input_audio": sound} for sound in sounds]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def extractor():
    return transformers.WhisperFeatureExtractor(feature_size=MELS, chunk_length=1)


def build(kind, folder):
    tower = {"num_mel_bins": MELS, "max_source_positions": 50, "initializer_range": 0.2}
    if kind == "voxtral":
        tokenizer, placeholder = _tekken(folder), "[AUDIO]"
        tower |= {"hidden_size": 16, "intermediate_size": 32}
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2}
    else:
        template = transformers.Qwen2AudioProcessor.default_chat_template.fget(None)
        tokenizer, placeholder = families.stand_in_tokenizer(template), "<|AUDIO|>"
        tokenizer.save_pretrained(folder)
        tower |= {"d_model": 16, "encoder_ffn_dim": 32}
        tower |= {"encoder_layers": 1, "encoder_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text_settings(tokenizer, model_type="llama" if kind == "voxtral" else "qwen2"),
        audio_config=tower,
        audio_token_id=tokenizer.convert_tokens_to_ids(placeholder),
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    extractor().save_pretrained(folder)
    return str(folder)


def _tekken(folder):
    """As Voxtral is published: a tekken.json that hears, and no template."""
    whole = json.loads(families.vocabulary_file(families.FAMILIES["mistral-nemo"]).read_text())
    names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += [SpecialTokens.audio, SpecialTokens.begin_audio, SpecialTokens.transcribe]
    special = [{"rank": n, "token_str": name, "is_control": True} for n, name in enumerate(names)]
    sizes = {"default_vocab_size": 640, "default_num_special_tokens": 40, "num_vocab_tokens": 600}
    spectrum = {"num_mel_bins": MELS, "hop_length": 160, "window_size": 400}
    audio = {"sampling_rate": RATE, "frame_rate": 25, "chunk_length_s": 1}
    tekken = {
        "config": whole["config"] | sizes | {"version": "v7"},
        "vocab": whole["vocab"][:600],
        "special_tokens": special,
        "audio": audio | {"audio_encoding_config": spectrum},
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return transformers.MistralCommonBackend(folder / "tekken.json")
