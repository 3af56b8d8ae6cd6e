"""Keep the learning curves that the manual shows, and draw them. It needs the `bench` extra.

python benchmarks/curves.py      # draw them again
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent.parent / "docs" / "curves"


def keep(
    plot: str, name: str, series: Mapping[str, Sequence[float]], held_out: Mapping[str, Any]
) -> None:
    rounded = {key: [round(value, 4) for value in values] for key, values in series.items()}
    # The minutes depend on what else the machine was doing.
    figures = {key: value for key, value in held_out.items() if key != "training_minutes"}
    entries = _kept(plot) | {name: {"held_out": figures, **rounded}}
    lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in sorted(entries.items()))
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{plot}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def draw_rl(plot: str = "rl") -> None:
    runs = _kept(plot)
    figure, (left, right) = _figure(2, width_ratios=[3, 2])
    for place, (name, run) in enumerate(runs.items()):
        strict, colour = run["held_out"]["strict"], f"C{place}" if place < 10 else "black"
        left.plot(range(1, len(run["reward"]) + 1), run["reward"], color=colour)
        low, high = strict["interval"]
        right.barh(name, strict["gain"], xerr=(high - low) / 2, color=colour)
    left.set(xlabel="step", title="Mean training reward")
    right.set(xlabel="points, with the paired 95% interval", title="Gain in held-out accuracy")
    right.invert_yaxis()
    _save(figure, plot)


def draw_given() -> None:
    runs = _kept("given")
    figure, axes = _figure(len(runs))
    for plot, (name, run) in zip(axes, runs.items(), strict=True):
        plot.plot(range(1, len(run["loss"]) + 1), run["loss"])
        plot.set(xlabel="step", title=f"{name}: training loss")
    _save(figure, "given")


def _kept(plot: str) -> dict[str, Any]:
    file = FOLDER / f"{plot}.json"
    return json.loads(file.read_text()) if file.exists() else {}


def _figure(plots: int, **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    axes = figure.subplots(1, plots, squeeze=False, **options)[0]
    for plot in axes:
        plot.spines[["top", "right"]].set_visible(False)
    axes[0].locator_params("x", integer=True)
    return figure, axes


def _save(figure: Any, plot: str) -> None:
    figure.savefig(FOLDER / f"{plot}.png", dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    draw_rl()
    draw_rl("agents")
    draw_given()
