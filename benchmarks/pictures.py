"""Does SmolVLM learn to say which colour is in a corner, and does it do so by looking?

    python benchmarks/pictures.py

The held-out tasks are asked twice: with their own pictures, and with each other's. Running it again
continues it.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from learning import finish, paired, read_lines, strict
from PIL import Image, ImageDraw

import callgrove as cg
from callgrove.config.overrides import parse_overrides

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
CORNERS = ("top left", "top right", "bottom left", "bottom right")
SETTINGS = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "vision": {"tiles": False},
    "sampling": {"max_tokens": 4},
    "steps": 60,
    "optim": {"lr": 1e-5},
}


def draw(file: Path, colours: list[str], draws: random.Random) -> None:
    picture = Image.new("RGB", (256, 256), "white")
    for corner, colour in enumerate(colours):
        x, y = (64 + 128 * side + draws.randint(-14, 14) for side in (corner % 2, corner // 2))
        half = draws.randint(28, 46)
        ImageDraw.Draw(picture).rectangle((x - half, y - half, x + half, y + half), fill=colour)
    picture.save(file)


def write_tasks(folder: Path, trained: int, held_out: int) -> None:
    """No held-out picture has the same colours in the same corners as one that is trained on."""
    draws, layouts = random.Random(0), {}
    while len(layouts) < trained + held_out:
        layouts.setdefault(tuple(draws.sample(COLOURS, 4)), f"{len(layouts)}.png")
    folder.mkdir(parents=True, exist_ok=True)
    for colours, name in layouts.items():
        draw(folder / name, list(colours), draws)

    def row(kind: str, colours: tuple[str, ...], corner: int, image: str) -> dict[str, Any]:
        prompt = f"What colour is the square at the {CORNERS[corner]}? One word."
        task = {"prompt": prompt, "image": image, "answer": colours[corner], "category": kind}
        return {"id": f"{kind}/{layouts[colours]}/{corner}", **task}

    train, test = list(layouts)[:trained], list(layouts)[trained:]
    files = {
        "train": [row("train", c, corner, layouts[c]) for c in train for corner in range(4)],
        "test": [
            row(kind, c, n % 4, layouts[test[n - shift]])
            for kind, shift in (("own", 0), ("shuffled", 1))
            for n, c in enumerate(test)
        ],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(one) + "\n" for one in rows))


def names_the_colour(task: cg.Task, episode: cg.Episode) -> bool:
    """In any words, so that no gain comes from the form of the answer."""
    return [colour for colour in COLOURS if colour in episode.reply.text.lower()] == [task.answer]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pictures", type=int, default=100, help="to train on")
    parser.add_argument("--out", type=Path, default=Path("runs", "pictures"))
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    args = parser.parse_args()
    write_tasks(data := args.out / "data", args.pictures, held_out=200)
    tasks = {"data": {"train": data / "train.jsonl", "eval": data / "test.jsonl"}}
    config = cg.Config(algorithm="grpo", **SETTINGS, **tasks, reward=names_the_colour)
    finish(out := args.out / "run", config.updated(parse_overrides(args.settings)).given())

    before, *_, after = map(read_lines, sorted(out.glob("episodes/eval-*.jsonl")))
    figures = {}
    for kind in ("own", "shuffled"):
        sides = ([e for e in side if e["task"].startswith(kind)] for side in (before, after))
        figures[kind] = paired(*sides, strict)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
