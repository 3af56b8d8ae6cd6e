"""Open a run: lock its folder, load its models from the last checkpoint, and record its start."""

from contextlib import ExitStack
from typing import Any

from callgrove.config import DERIVED
from callgrove.config.files import read_toml
from callgrove.protocols import CRITIC
from callgrove.runs import earlier_stages, ownership
from callgrove.runs.checkpoints import Checkpoints, Progress
from callgrove.training import console
from callgrove.training.engine import Engine
from callgrove.training.eval_sets import digest_of
from callgrove.training.setup.fingerprints import fingerprints
from callgrove.training.setup.prepare import Setup
from callgrove.training.setup.resolving import derived_values, storable
from callgrove.util.files import read_text


def open_run(setup: Setup, resources: ExitStack) -> tuple[Engine, Progress]:
    """`resources` is given what must be closed when the run ends."""
    folder, checkpoints = setup.folder, Checkpoints(setup.folder)
    with ExitStack() as stack:
        stack.callback(folder.unlock)
        if setup.resume:
            folder.lock()
            folder.remove_scratch()
        progress = checkpoints.latest()
        models = list(setup.config.trained)
        if setup.config.critic.model:
            models.append(CRITIC)
        step = progress.step
        homes = {name: checkpoints.home(step, name).absolute() for name in models if step}
        weights = {name: home / "model" for name, home in homes.items()}
        engine = Engine(setup.config, setup.functions, trainable=True, weights=weights)
        stack.callback(engine.close)
        for name, home in homes.items():
            engine.models[name].load_optimizer(home)
        engine.publish()
        if not setup.resume:  # Only now, so that a model that fails to load leaves no folder.
            folder.lock()
            folder.check_unused()
        _record_start(setup, engine, step)
        resources.push(stack.pop_all())
    return engine, progress


def _record_start(setup: Setup, engine: Engine, step: int) -> None:
    config, folder, splits = engine.config, setup.folder, setup.splits
    facts: dict[str, Any] = {"workers": None, **engine.facts}
    facts |= {"loop": setup.loop, "data_hash": splits.digest, "commits": setup.commits}
    if setup.sets:
        facts["sets"] = digest_of(setup.sets)
    if not step:
        facts["models"] = fingerprints(config)
    stored = storable(config)
    if setup.resume:  # It keeps what the run derived when it began, and derives nothing.
        derived = read_toml(read_text(folder.path / "config.toml")).get(DERIVED, {})
    else:
        derived = derived_values(stored, setup.given)
    folder.begin(stored | {DERIVED: derived}, step, **facts)
    (ownership.renew if setup.resume else ownership.claim)(folder)
    earlier_stages.record(folder, splits)
    console.say(console.describe_model(config.model, engine.facts))
    if splits.train:
        console.say(console.describe_data(config, splits))
    console.say(f"{'Resuming' if setup.resume else 'Writing'} {folder.path}")
