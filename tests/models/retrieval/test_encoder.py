"""Embeddings are those of sentence-transformers, and a catalogue's are computed once."""

import shutil
from pathlib import Path

import embedders
import pytest
import torch
from huggingface_hub import constants

import callgrove as cg
from callgrove.config.retrieval import DEFAULT_RETRIEVER
from callgrove.models.retrieval import index
from callgrove.models.retrieval.encoder import Encoder
from callgrove.models.revisions import for_transformers

TEXTS = ["paint a boat", "Mend my MUG please", "", "open a lamp " * 30, "hide"]
PROMPTS = {"prompts": {"query": "query ", "document": "passage "}}
PLAIN = ("Transformer", "Pooling")
LAYOUTS = {
    "mean": {},
    "cls": {"pooling": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}},
    "max": {"pooling": {"pooling_mode": "max"}, "modules": PLAIN},
    "last": {"pooling": {"pooling_mode_lasttoken": True}, "model": PROMPTS},
    "dot": {"modules": PLAIN, "model": {"similarity_fn_name": "dot"}},
    "short and lower": {"inputs": {"max_seq_length": 5, "do_lower_case": True}},
}


def assert_agree(encoder, theirs):
    with torch.no_grad():
        queries, tools = encoder.query_ids(TEXTS), encoder.tool_ids(TEXTS)
        ours = [encoder.embed(queries), encoder.embed(tools)]
        ours.append(encoder.vectors(queries) @ encoder.vectors(tools).T)
    expected = [theirs.encode_query(TEXTS), theirs.encode_document(TEXTS)]
    expected.append(theirs.similarity(*expected))
    for found, wanted in zip(ours, expected, strict=True):
        torch.testing.assert_close(found, torch.as_tensor(wanted), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_sentence_transformers_agrees_on_its_folders_and_on_ours(layout, tmp_path):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    encoder = Encoder(folder := embedders.save(tmp_path / "given", **LAYOUTS[layout]))
    assert_agree(encoder, theirs := load(folder, device="cpu"))
    theirs.save(str(tmp_path / "theirs"), create_model_card=False)
    assert_agree(Encoder(str(tmp_path / "theirs")), theirs)
    encoder.save(tmp_path / "ours")
    assert_agree(encoder, load(str(tmp_path / "ours"), device="cpu"))


@pytest.mark.parametrize("name", [DEFAULT_RETRIEVER, "intfloat/e5-small-v2"])
def test_sentence_transformers_agrees_on_real_models(name, tmp_path):
    load = pytest.importorskip("sentence_transformers").SentenceTransformer
    repository, revision = for_transformers(name)
    prompts = {"query": "query: ", "document": "passage: "} if "e5" in name else None
    try:
        theirs = load(repository, device="cpu", prompts=prompts, **revision)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    assert_agree(encoder := Encoder(name), theirs)
    encoder.save(tmp_path)
    assert_agree(encoder, load(str(tmp_path), device="cpu"))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules": (*PLAIN, "Dense")}, "its modules are Transformer, Pooling, Dense"),
        ({"pooling": {"pooling_mode_weightedmean_tokens": True}}, "pools by weightedmean"),
        ({"pooling": {"pooling_mode": ["mean", "max"]}}, "pools by mean and max"),
        ({"pooling": {"include_prompt": False}, "model": PROMPTS}, "leaves its prompts out"),
        ({"model": {"similarity_fn_name": "euclidean"}}, "similarity is euclidean"),
        ({"model": {"truncate_dim": 8}}, "sets truncate_dim=8"),
        ({"model": {"model_type": "SparseEncoder"}}, "sets model_type"),
        ({"model": {"default_prompt_name": "gone"}}, "damaged"),
        ({"inputs": [1]}, "damaged"),
    ],
)
def test_what_cannot_be_honoured_is_refused(files, cause, tmp_path):
    with pytest.raises(cg.InputError, match=f"cannot be the retriever: .*{cause}"):
        Encoder(embedders.save(tmp_path, **files))


def test_a_chat_model_is_refused(tiny):
    with pytest.raises(cg.InputError, match=r"has no modules\.json"):
        Encoder(tiny)


def test_a_long_text_is_not_cut_in_silence(tmp_path, caplog):
    encoder = Encoder(embedders.save(tmp_path))
    encoder.query_ids(["hide"])
    assert "reads only" not in caplog.text
    encoder.query_ids(["hide " * 40])
    assert "reads only the first 32 tokens" in caplog.text


def test_a_catalogue_is_embedded_once_for_each_content_of_a_model(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", tmp_path / "cache")
    embedded, tool_ids = [], Encoder.tool_ids
    monkeypatch.setattr(Encoder, "tool_ids", lambda *a: embedded.append(1) or tool_ids(*a))
    model, tools = embedders.save(tmp_path / "a"), tuple(f"open {n}" for n in range(70))

    def scores(model, tools=tools):
        return index.load_index(str(model)).scores("open 7", tools)

    first = scores(model)
    assert (scores(model), len(embedded)) == (first, 1)
    assert (scores(shutil.copytree(model, tmp_path / "b")), len(embedded)) == (first, 1)
    (file,) = Path(constants.HF_ASSETS_CACHE).rglob("*.npz")
    whole = file.read_bytes()
    for count, damaged in enumerate([b"", whole[:999], whole[:999] + b"xxxx" + whole[1003:]], 2):
        file.write_bytes(damaged)
        copy = shutil.copytree(model, tmp_path / str(count))
        assert (scores(copy), len(embedded)) == (first, count)
    assert scores(model, ("hide", *tools[1:]))[0] != first[0]
    assert scores(embedders.save(model, seed=1)) != first
    assert scores(embedders.save(model, pooling={"pooling_mode": "cls"})) != first
