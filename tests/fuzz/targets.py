"""What each parser promises, whatever it is given. A target makes one case and checks it."""

import asyncio
import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import signal
import tomllib
from contextlib import chdir, contextmanager, suppress
from functools import cache, partial
from pathlib import Path

import httpx2
import pyarrow as pa
import support
import tomli_w
import yaml
from fuzz import seeds
from fuzz.mutations import VALUES, spoiled_bytes, spoiled_text, spoiled_value
from PIL import Image
from pyarrow import ipc, parquet

from callgrove.chat import parsing
from callgrove.chat.media import as_media, opened
from callgrove.chat.template import ChatTemplate
from callgrove.chat.tools import as_tool
from callgrove.config import Config, Data, Limits
from callgrove.config.files import read_settings
from callgrove.config.overrides import flatten, parse_overrides
from callgrove.data.splits import read_splits
from callgrove.errors import InputError
from callgrove.serving.endpoint.forms import Answer
from callgrove.serving.endpoint.routes import model_api
from callgrove.tools.importing.convert import convert
from callgrove.tools.importing.sources import find_launch

SECONDS = 3.0
"""Of processor time, for one case."""
_as_yaml = partial(yaml.safe_dump, sort_keys=False)
_as_xz = partial(lzma.compress, preset=0)
_strict_json = partial(json.loads, parse_constant=int)  # `int` raises for NaN and Infinity.


class TooSlow(BaseException):
    """Not an Exception, which a parser might catch."""


@contextmanager
def time_limit():
    def stop(*_):
        raise TooSlow(f"It took over {SECONDS} s.")

    before = signal.signal(signal.SIGVTALRM, stop)
    signal.setitimer(signal.ITIMER_VIRTUAL, SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def prepare(folder):
    """The files that the seeds name, and what is slow only the first time."""
    Image.new("RGB", (4, 4)).save(folder / "a.png")
    (folder / "code.py").write_text("open('ran', 'w').close()")
    (folder / "own.yaml").write_text(_as_yaml(seeds.HYDRA))
    _api()
    _table(seeds.ROWS)


def run(target, random, folder):
    """Leaves the input in the folder's file `case`."""
    with chdir(folder), time_limit():
        target(random)


def replies(random):
    """Reading never raises, keeps the text, and gives calls that JSON can hold."""
    text = spoiled_text(random, random.choice(seeds.REPLIES), seeds.REPLIES)
    tools = [as_tool(seeds.TOOL)]
    if random.randrange(3) == 0:
        with suppress(InputError):
            tools = [as_tool(spoiled_value(random, seeds.TOOL))]
    _saved(json.dumps([text, tools]))
    own = parsing.parse_reply(text, tools, random.choice(parsing.SYNTAXES))
    for reply in (parsing.auto(text, tools), own):
        assert reply.text == text
        assert not (reply.parse_error and reply.tool_calls)
        calls = [(call.name, call.arguments, call.id) for call in reply.tool_calls]
        json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()


def layouts(random):
    """A row gives tasks that a run can store and tokenize, or an InputError."""
    row = spoiled_value(random, random.choice(seeds.ROWS), seeds.ROWS)
    columns = random.choice([{}] * 7 + [{"prompt": "prompt", "answer": "answer.0"}])
    _read(json.dumps(row), columns=columns)


def files(random):
    """So does a file of any kind."""
    rows = random.sample(seeds.ROWS, random.randint(1, 2))
    data = random.choice([_as_lines, _as_array, _as_csv, _as_csv, _as_parquet, _as_arrow])(rows)
    if is_text := isinstance(data, str):
        encoding = random.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
        data = spoiled_text(random, data).encode(encoding)
        data = random.choice([bytes] * 6 + [gzip.compress, bz2.compress, _as_xz])(data)
    if not is_text or random.randrange(4) == 0:
        data = spoiled_bytes(random, data)
    _read(data, skip_broken=True, encoding=random.choice([None] * 6 + ["cp1252", "utf-16"]))


def images(random):
    """An image that is accepted can be shown."""
    kind = random.choice(["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"])
    (turned := Image.Exif())[0x0112] = 6
    Image.new("RGB", (8, 4), "red").save(stream := io.BytesIO(), kind, exif=turned)
    try:
        image = as_media(_saved(spoiled_bytes(random, stream.getvalue())))
    except InputError:
        return
    assert opened(image).size == image.size


def configs(random):
    """A config file gives a Config or an InputError."""
    if random.randrange(2):
        text = random.choice([json.dumps, _as_yaml])(spoiled_value(random, seeds.SETTINGS))
    else:
        texts = [seeds.YAML, tomli_w.dumps(seeds.SETTINGS), json.dumps(seeds.SETTINGS)]
        text = spoiled_text(random, random.choice(texts), texts)
    with suppress(InputError):
        Config(**read_settings(_saved(text)))


def overrides(random):
    """So do overrides."""
    words = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}"
        for key, value in flatten(seeds.SETTINGS).items()
    ]
    with suppress(InputError):
        Config(**parse_overrides(_spoiled_words(random, random.sample(words, 3), words)))


def commands(random):
    """An import gives TOML or an InputError, and runs nothing."""
    others = " ".join(seeds.COMMANDS).split()
    _import(["run", *_spoiled_words(random, random.choice(seeds.COMMANDS).split(), others)])


def scripts(random):
    """So does one of a script or of YAML."""
    texts = [*seeds.SCRIPTS, _as_yaml(seeds.HYDRA)]
    if random.randrange(4) == 0:
        text = _as_yaml(spoiled_value(random, seeds.HYDRA))
    else:
        text = spoiled_text(random, random.choice(texts), [*texts, seeds.YAML])
    _import([_saved(text)])


def requests(random):
    """A request gets JSON or events, and never a 5xx."""
    path, body = random.choice(list(seeds.REQUESTS.items()))
    body = body | {"stream": True} if "stream" in body and random.randrange(2) else body
    if random.randrange(5) == 0:
        text = spoiled_text(random, json.dumps(body))
    else:
        text = json.dumps(spoiled_value(random, body, seeds.REQUESTS.values()))
    reply = random.choice(seeds.REPLIES)
    reply = spoiled_text(random, reply) if random.randrange(4) == 0 else reply
    _saved(json.dumps([path, text, reply]))
    response = post(path + random.choice(["", "?alt=sse"]), text, reply)
    assert response.status_code < 500, response.text
    if not response.headers["content-type"].startswith("text/event-stream"):
        _strict_json(response.text)
    for line in response.text.split("\n"):
        if line.startswith("data: {"):
            assert not _strict_json(line.removeprefix("data: ")).get("error")


TARGETS = [replies, layouts, files, images, configs, overrides, commands, scripts, requests]


def post(path, body, reply="Hello"):
    """To the endpoint in this process, where a model that has seen the prompt gives `reply`."""

    async def send():
        app, model = _api()
        model.reply = reply
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
            return await client.post(f"http://in-process{path}", content=body.encode())

    return asyncio.run(send())


class _Model:
    def __init__(self):
        self.template, self.reply = ChatTemplate(support.tokenizer()), ""

    async def answer(self, ask, attempt, on_text=None):
        prompt = self.template.render(ask.messages, ask.tools)
        return Answer(attempt.id, parsing.auto(self.reply, ask.tools), len(prompt.ids), 1, False)

    def refused(self, message):
        pass


@cache
def _api():
    model = _Model()
    return model_api(lambda key, request: model, Limits()), model


def _saved(data):
    Path("case").write_bytes(data.encode(errors="replace") if isinstance(data, str) else data)
    return "case"


def _read(data, **settings):
    with suppress(InputError):
        splits = read_splits(Data(train=_saved(data), **settings), evaluates=True)
        assert splits.digest
        for task in splits.train:
            _api()[1].template.render(task.messages, task.tools)


def _import(words):
    with suppress(InputError):
        tomllib.loads(convert(find_launch(words)).text.encode().decode())
    assert not Path("ran").exists()


def _spoiled_words(random, words, others):
    """As the system passes them: without NUL, and with a surrogate for a byte that is not UTF-8."""
    for _ in range(random.randint(1, 2)):
        at = random.randrange(len(words))
        key, equals, value = words[at].rpartition("=")
        value = random.choice([str(random.choice(VALUES)), spoiled_text(random, value, others)])
        word = random.choice([key + equals + value, spoiled_text(random, words[at], others)])
        words[at] = word.replace("\0", "").replace("\ud83d", "\udcff")
    _saved(json.dumps(words))
    return words


def _as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows)


def _as_array(rows):
    return json.dumps(rows if len(rows) > 1 else {"data": rows}, indent=1)


def _as_csv(rows):
    cells = [cell if isinstance(cell, str) else json.dumps(cell) for cell in rows[0].values()]
    csv.writer(text := io.StringIO()).writerows([["Title"], rows[0], cells])
    return text.getvalue()


def _as_parquet(rows):
    parquet.write_table(_table(rows), sink := io.BytesIO(), compression="none")
    return sink.getvalue()


def _as_arrow(rows):
    table, new = _table(rows), ipc.new_file if len(rows) > 1 else ipc.new_stream
    with new(sink := io.BytesIO(), table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def _table(rows):
    return pa.Table.from_pylist([rows[0] | {"day": datetime.date(2026, 1, 1)}] * 2)
