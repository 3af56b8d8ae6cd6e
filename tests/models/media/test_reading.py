import asyncio
import base64
import json
import os
import sys

import numpy as np
import pyarrow
import pytest
import support
from PIL import Image
from pyarrow import parquet
from seeing import as_bytes, picture

import callgrove as cg
from callgrove.chat.media import as_media, contents, opened
from callgrove.data.reading import TaskReader
from callgrove.data.splits import read_splits
from callgrove.envs.toolbox import Toolbox
from callgrove.records import IMAGE_MARK as MARK

DATA = as_bytes(picture(0))
BASE64 = base64.b64encode(DATA).decode()
URL = f"data:image/png;base64,{BASE64}"


def parts(image, **columns):
    return {
        "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}],
        **columns,
    }


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a b.png").write_bytes(DATA)
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "What?", "image": "in/a b.png"},
        {"prompt": "What?", "Image": " in\\a b.png "},
        {"prompt": "<image>What?", "images": [URL]},
        {"prompt": "What?", "images": json.dumps(["in/a b.png"])},
        {"image": "in/a b.png", "conversations": [{"from": "human", "value": "<image>What?"}]},
        {"messages": [{"role": "user", "content": "What?", "images": ["in/a b.png"]}]},
        parts({"type": "image_url", "image_url": {"url": URL, "detail": "low"}}),
        parts({"type": "input_image", "image_url": URL}),
        parts({"type": "image", "source": {"type": "base64", "data": BASE64}}),
        parts({"type": "image", "path": "in/a b.png"}),
        parts({"type": "image", "text": None}, images=["in/a b.png"]),
    ],
)
def test_each_usual_form_gives_the_same_task_and_survives_conversion(folder, row):
    file = support.write_lines(folder / "rows.jsonl", [row])
    files = [file, *(str(folder / "out" / name) for name in ("a.jsonl", "a.parquet"))]
    for converted in files[1:]:
        support.document("data", "convert", file, converted)
    for source in files:
        (task,) = support.tasks_in(source)
        assert task.messages == (
            {"role": "user", "content": f"{MARK}What?", "images": [as_media(DATA)]},
        )


def test_bytes_in_parquet_and_objects_from_python(tmp_path):
    rows = [{"prompt": "What?", "images": [{"bytes": DATA, "path": "gone.png"}]}]
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    objects = [{"prompt": "What?", "image": one} for one in (picture(0), DATA)]
    for task in support.tasks_in(str(tmp_path / "rows.parquet")) + support.tasks_in(objects):
        assert opened(task.messages[0]["images"][0]).tobytes() == picture(0).tobytes()


def test_broken_images_are_named_by_row(folder):
    (folder / "cut.png").write_bytes(DATA[:200])
    (folder / "page.png").write_text("<html>")
    Image.new("1", (9000, 9000)).save(folder / "huge.png")
    causes = {
        "gone.png": "does not exist",
        "cut.png": "cut short",
        "page.png": "is not one of PNG",
        "huge.png": "over the limit",
        "https://example.com/a.png": "never fetched",
        "data:image/png,abc": "base64",
    }
    rows = [{"prompt": "What?", "image": name} for name in ("in/a b.png", *causes)]
    rows += [{"prompt": "<image><image>", "image": URL}, parts({"type": "image"})]
    file = support.write_lines(folder / "rows.jsonl", rows)
    result = support.callgrove("data", "convert", file, folder / "out.jsonl")
    assert result.exit_code == 2
    assert "line 2: the image 'gone.png' does not exist" in result.stderr

    reader = TaskReader(file, cg.Config().data)
    assert len(list(reader.tolerant())) == 1
    expected = enumerate([*causes.values(), "1 images, and its messages 2", "none is given"], 1)
    for problem, (row, cause) in zip(reader.row_counts.problems, expected, strict=True):
        assert (problem.row, cause in problem.message) == (row, True), problem


@pytest.mark.parametrize("row", [{"img": "in/a b.png"}, {"image": "python:3.11"}])
def test_a_column_that_may_hold_images_and_is_not_shown_is_named(caplog, row):
    (task,) = support.tasks_in([{"prompt": "What?", **row}])
    assert task.extra == row
    assert f"data.columns.images={next(iter(row))}" in caplog.text


def test_tasks_that_differ_only_in_their_image_are_split_apart():
    rows = [{"prompt": "What?", "image": as_bytes(picture(n))} for n in range(10)]
    splits = read_splits(cg.Config(data={"train": rows, "held_out": 3}).data, evaluates=True)
    assert (len(splits.held_out), len(splits.train)) == (3, 7)


def test_an_image_is_shown_as_a_viewer_would():
    (turned := Image.Exif())[0x0112] = 6
    assert as_media(as_bytes(picture(0, (40, 20)), "JPEG", exif=turned)).size == (20, 40)
    clear, deep = Image.new("RGBA", (4, 4)), Image.fromarray(np.full((4, 4), 32896, np.uint16))
    shown = [opened(as_media(as_bytes(one))).getpixel((0, 0)) for one in (clear, deep)]
    assert shown == [(255, 255, 255), (128, 128, 128)]


def test_a_file_that_changes_is_noticed(folder):
    image = as_media(file := folder / "in" / "a b.png", folder)
    picture(1).save(file)
    with pytest.raises(cg.InputError, match="has changed"):
        opened(image)


def test_a_row_may_name_an_image_anywhere_but_no_other_file(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / "notes.png").write_text("Private. " * 10)
    os.mkfifo(folder / "pipe.png")

    def image_at(name):
        file = support.write_lines(folder / "in" / "rows.jsonl", [{"prompt": "Q", "image": name}])
        return support.tasks_in(file)[0].messages[0]["images"][0]

    for name in (str(folder / "in" / "a b.png"), "~/in/a b.png", "../in/a b.png"):
        image = image_at(name)
        assert contents(image) == DATA
    for name, cause in {"../notes.png": "is not one of PNG", "../pipe.png": "not exist"}.items():
        with pytest.raises(cg.InputError, match=cause):
            image_at(name)
        # What a run copies is read again, and by then the name may stand for another file.
        (folder / "in" / "a b.png").unlink()
        (folder / "in" / "a b.png").symlink_to(name)
        with pytest.raises(cg.InputError, match="has changed"):
            contents(image)


@pytest.mark.parametrize("by_name", [False, True])
def test_datasets_is_not_left_to_open_an_images_address(tmp_path, monkeypatch, by_name):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *_, **__: pytest.fail("Opened."))
    cells = [{"bytes": DATA, "path": None}, {"bytes": None, "path": "https://a.invalid/a.png"}]
    features = {"prompt": datasets.Value("string"), "images": datasets.List(datasets.Image())}
    schema = datasets.Features(features).arrow_schema
    table = pyarrow.Table.from_pylist([{"prompt": "Q", "images": [c]} for c in cells], schema)
    parquet.write_table(table, tmp_path / "train.parquet")
    dataset = datasets.Dataset(table)
    data = cg.Config(data=f"hf:{tmp_path}" if by_name else dataset).data
    (task,) = (reader := TaskReader(data.train, data)).tolerant()
    assert task.messages[0]["images"] == [as_media(DATA)]
    assert "never fetched" in reader.row_counts.problems[0].message
    assert dataset.features["images"].feature.decode


def test_a_tool_gives_images_as_objects_and_never_by_naming_a_file(folder):
    file = folder / "in" / "a b.png"

    def result_of(value):
        def look() -> object:
            """Look."""
            return value

        return asyncio.run(Toolbox([look], 5, 4000).result(cg.ToolCall("look", {}), ["look"]))

    for value in (
        picture(0),
        np.array(picture(0)),
        DATA,
        URL,
        file,
        {"type": "image", "data": BASE64},
    ):
        message = result_of(["Here: ", value])
        assert (message["content"], message["images"][0].size) == (f"Here: \n{MARK}", (32, 32))
    records = result_of([picture(0), {"text": "Shoe", "price": 30}, "x" * 5000, picture(1)])
    assert records["content"].startswith(f'["{MARK}",{{"text":"Shoe","price":30}}')
    assert records["content"].endswith(f"were cut]{MARK}")
    for value in (str(file), {"type": "image", "path": str(file)}, np.zeros((7, 7, 3), np.uint8)):
        assert "images" not in result_of(value)


def test_without_pillow_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(cg.InputError, match="`vision` extra"):
        support.tasks_in([{"prompt": "What?", "image": DATA}])
