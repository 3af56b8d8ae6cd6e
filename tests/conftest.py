import re
from collections import Counter

import hypothesis
import pytest
import support
import torch

import callgrove as cg
from callgrove.engine.learning.packing import PASS_FACTORS

hypothesis.settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")
torch.backends.cudnn.allow_tf32 = False  # Or a GPU's image encoders would keep three digits.

SLOWEST = "test_every_setting.py"


def pytest_collection_modifyitems(items):
    """Files with many tests go first, as xdist would have them, but after one long test."""
    counts = Counter(item.path for item in items)
    items.sort(key=lambda item: (item.path.name != SLOWEST, -counts[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """On a CPU any number of ranks can run. On GPUs, a test may ask for more than there are."""
    try:
        return (yield)
    except cg.InputError as error:
        if support.DEVICE == "cuda" and re.search(r"needs \d+ GPUs|GPUs of their own", str(error)):
            pytest.skip("it needs more GPUs")
        raise


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models gain nothing from more, and subprocesses must round as this one does."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_with_traps(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """With heads as large as the servers' kernels and FlexAttention need."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 320}
    return save_with_traps(tmp_path_factory.mktemp("wide"), initializer_range=0.08, **sizes)


def save_with_traps(folder, **sizes):
    """A model folder with traps: dropout, generation defaults, and padding that is end-of-text."""
    tokenizer = support.tokenizer()
    traps = {"attention_dropout": 0.5, "tie_word_embeddings": True}
    network = support.network("llama", **{"vocab_size": len(tokenizer)} | traps | sizes)
    network.generation_config.update(
        do_sample=True, top_k=1, repetition_penalty=2.0, eos_token_id=[0, 2]
    )
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def cheap_passes(monkeypatch):
    """As on a CPU, so that on a GPU too a short prefix gets passes of its own."""
    monkeypatch.setitem(PASS_FACTORS, support.DEVICE, 1)


@pytest.fixture
def settings(tiny, tmp_path):
    """A run that takes a fraction of a second."""
    rows = [{"messages": support.ask(f"hello {n}")} for n in range(20)]
    return {
        "model": tiny,
        "data": support.write_lines(tmp_path / "tasks.jsonl", rows),
        "reward": "support:even_ids",
        "out": tmp_path / "run",
        "steps": 3,
        "tasks_per_step": 2,
        "group_size": 4,
        "device": support.DEVICE,
        "precision": "fp32",
        "sampling": {"max_tokens": 6},
        "optim": {"lr": 0.01},
    }


@pytest.fixture
def given(tiny, tmp_path):
    """The same for an algorithm that learns from given replies: pairs that prefer one answer."""
    rows = [
        {"prompt": f"hello {n}", "chosen": "the city weather", "rejected": "room days"}
        for n in range(24)
    ]
    return {
        "model": tiny,
        "data": {"train": support.write_lines(tmp_path / "pairs.jsonl", rows), "held_out": 6},
        "out": tmp_path / "run",
        "tasks_per_step": 8,
        "device": support.DEVICE,
        "precision": "fp32",
        "optim": {"lr": 0.02},
    }


@pytest.fixture(scope="session", autouse=True)
def own_user_folders(tmp_path_factory):
    """For the cache of embeddings, and the record of which runs are one's own."""
    folder = str(tmp_path_factory.mktemp("assets"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", folder)
        patch.setenv("HF_ASSETS_CACHE", folder)
        patch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", folder)
        yield
