"""Does a small model learn to pick a tool from speech, and does it do so by listening?

    python benchmarks/speech.py

It needs the program espeak-ng. The model is Qwen2-Audio's architecture, with whisper-tiny's encoder
and a new language model of two layers. That first learns the form of a call, from clips that say
nothing of their answers. It is then trained twice: with each task's own clip, and with the clips
shuffled. No held-out voice is trained on. Running it again continues it.
"""

import argparse
import json
import random
import subprocess
from pathlib import Path
from typing import Any

import torch
import transformers
from learning import finish, report, strict

from callgrove.config.overrides import parse_overrides

REQUESTS = {
    "lights_on": ("turn on the lights", "it is too dark in here", "switch the lamp on"),
    "lights_off": ("turn off the lights", "it is too bright in here", "switch the lamp off"),
    "play_music": ("play some music", "put on a song", "I want to hear my playlist"),
    "get_weather": ("what is the weather", "will it rain today", "how cold is it outside"),
    "set_timer": ("set a timer", "start a countdown", "remind me in ten minutes"),
    "lock_door": ("lock the door", "make sure the house is shut", "bolt the front entrance"),
    "call_taxi": ("call a taxi", "get me a cab", "I need a ride to the station"),
    "read_mail": ("read my mail", "are there new messages", "check the inbox"),
}
VOICES = {
    "train": "m1 m2 m3 m4 m5 f1 f2 f3 adam Alicia Andy aunty boris klatt linda max steph",
    "validation": "m6 f4 david Andrea klatt2",
    "test": "m7 f5 Annie benjamin belinda edward grandma john klatt3 victor",
}
ACCENTS = ("en-us", "en")
SIZES = {"train": 1200, "validation": 120, "test": 240}
SECONDS = 4
"""The encoder's window, which is cut from 30 seconds to save time."""
SETTINGS = {
    "algorithm": "sft",
    "tasks_per_step": 16,
    "reward": "calls",
    "sampling": {"max_tokens": 16},
}


def build_model(folder: Path) -> None:
    whisper = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"], special_tokens=True)
    tokenizer.chat_template = transformers.Qwen2AudioProcessor.default_chat_template.fget(None)
    keys = ("d_model", "encoder_layers", "encoder_attention_heads", "encoder_ffn_dim")
    tower = {key: getattr(whisper.config, key) for key in (*keys, "num_mel_bins")}
    text = {"model_type": "qwen2", "vocab_size": len(tokenizer), "num_hidden_layers": 2}
    text |= {"hidden_size": 128, "intermediate_size": 384, "eos_token_id": tokenizer.eos_token_id}
    config = transformers.Qwen2AudioConfig(
        audio_config=tower | {"max_source_positions": 50 * SECONDS},
        text_config=text | {"num_attention_heads": 4, "num_key_value_heads": 4},
        audio_token_id=tokenizer.convert_tokens_to_ids("<|AUDIO|>"),
    )
    torch.manual_seed(0)
    network, weights = transformers.Qwen2AudioForConditionalGeneration(config), whisper.state_dict()
    weights["embed_positions.weight"] = weights["embed_positions.weight"][: 50 * SECONDS]
    network.model.audio_tower.load_state_dict(weights)
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(chunk_length=SECONDS).save_pretrained(folder)
    network.save_pretrained(folder)


def check_voices_differ() -> None:
    """espeak-ng takes its default in silence for a voice that it does not have."""
    names = " ".join(VOICES.values()).split()
    voices = [f"{accent}+{name}" for accent in ACCENTS for name in (*names, "none")]
    said = {subprocess.check_output(["espeak-ng", "-v", v, "--stdout", "a car"]) for v in voices}
    assert len(said) == len(voices)


def write_tasks(folder: Path, split: str) -> None:
    draws, tools, rows = random.Random(split), [{"name": name} for name in REQUESTS], []
    (folder / split).mkdir(parents=True, exist_ok=True)
    for n in range(SIZES[split]):
        name, clip = tools[n % len(tools)]["name"], f"{split}/{n}.wav"
        voice = f"{draws.choice(ACCENTS)}+{draws.choice(VOICES[split].split())}"
        manner = ["-s", str(draws.randint(140, 200)), "-p", str(draws.randint(30, 70))]
        words = draws.choice(REQUESTS[name])
        subprocess.run(["espeak-ng", "-v", voice, *manner, "-w", folder / clip, words], check=True)
        answer = [{"name": name, "arguments": {}}]
        rows.append({"id": clip, "audio": clip, "tools": tools, "answer": answer})
    clips = draws.sample([row["audio"] for row in rows], len(rows))
    shuffled = [row | {"audio": clip} for row, clip in zip(rows, clips, strict=True)]
    for kind, own in (("own", rows), ("shuffled", shuffled)):
        (folder / f"{split}-{kind}.jsonl").write_text("".join(f"{json.dumps(r)}\n" for r in own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    parser.add_argument("--out", type=Path, default=Path("runs", "speech"))
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    data, model = args.out / "data", args.out / "model"
    if not (model / "model.safetensors").exists():
        check_voices_differ()
        for split in SIZES:
            write_tasks(data, split)
        build_model(model)

    def settings(kind: str, **more: Any) -> dict[str, Any]:
        files = {"train": data / f"train-{kind}.jsonl", "eval": data / f"{args.split}-own.jsonl"}
        return SETTINGS | {"data": files, **more}

    form = {"model": str(model), "steps": 100, "optim": {"lr": 3e-3}}
    finish(start := args.out / "form", settings("shuffled", **form, eval={"every": 0}))
    training = {"model": str(start / "model"), "steps": 300, "optim": {"lr": 1e-3}}
    figures = {}
    for kind in ("own", "shuffled"):
        out = args.out / f"{args.split}-{kind}"
        finish(out, settings(kind, **training) | parse_overrides(args.settings))
        figures[kind] = report(out, [strict])
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
