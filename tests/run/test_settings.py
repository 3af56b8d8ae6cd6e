import re

import pytest
import support

import callgrove as cg
from callgrove.config import keys
from callgrove.run.functions import load_function
from callgrove.run.settings import parse_overrides
from callgrove.run.setup import as_config

FILES = {
    "a.toml": b'steps = 5\noptim.lr = 1e-5\n[loss]\nuse = "clipped"\nkl = 0.1\n',
    "b.toml": '\ufeffsteps = 5\r\n"optim.lr" = 1e-5\r\nloss.kl = 0.1'.encode(),
    "c.yaml": "steps: 5\noptim:\n  lr: 1e-5\nloss: {kl: 1e-1}\n".encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_then_overrides(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    overrides = ["optim.warmup=2", "out=007", "lora.targets=[q_proj,v_proj]", "loss.clip_low=0.3"]
    config = as_config(tmp_path / name, parse_overrides(overrides))
    assert (config.steps, config.optim.lr, config.optim.warmup, config.out) == (5, 1e-5, 2, "007")
    assert config.lora.targets == ["q_proj", "v_proj"]
    assert load_function("loss", config.loss).keywords == {"kl": 0.1, "clip_low": 0.3}


def test_another_function_does_not_inherit_parameters():
    config = cg.Config(loss={"use": "a.py:f", "beta": 1}).updated({"loss": "clipped"})
    assert load_function("loss", config.loss) is cg.losses.clipped


def test_a_file_can_import_its_siblings_and_takes_typed_parameters(tmp_path):
    (tmp_path / "sibling_of_mine.py").write_text("BASE = 2")
    (tmp_path / "my.py").write_text(
        "from __future__ import annotations\nfrom sibling_of_mine import BASE\n"
        "def f(task, episode, scale: float, word: str = ''): return BASE * scale, word"
    )
    overrides = [f"reward={tmp_path}/my.py:f", "reward.scale=.5", "reward.word=12"]
    assert load_function("reward", cg.Config(**parse_overrides(overrides)).reward)(0, 0) == (
        1,
        "12",
    )


def test_every_setting_is_in_the_manual():
    documented = re.findall(r"`([\w.]+)`", (support.ROOT / "docs/configuration.md").read_text())
    assert set(keys()) <= set(documented)
