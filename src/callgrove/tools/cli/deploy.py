"""The commands that put a trained model to use: `export` and `serve`."""

import signal
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from callgrove.config import Config, merge
from callgrove.config.overrides import parse_overrides
from callgrove.errors import InputError
from callgrove.runs.checkpoints import run_behind
from callgrove.serving.endpoint import listening
from callgrove.serving.service.access import key_for
from callgrove.tools.cli.arguments import Model, Overrides, Port, Trust
from callgrove.tools.cli.output import Document, show
from callgrove.tools.exporting import export as exporting
from callgrove.training.console import say
from callgrove.training.setup.combinations import check_service
from callgrove.training.setup.resolving import resolve
from callgrove.training.setup.trained import model_settings, teammates_of

_DTYPES = (
    "hf takes fp32 (the default), bf16 or f16. gguf takes f16 or fp32 (by default the first "
    "that keeps what was learned), q8_0, and with llama.cpp installed, q4_k_m or q4_0."
)
_INFERENCE_DEFAULTS = {"sampling.max_tokens": 1024}
_TRAINING_DEFAULTS = {"checkpoint.every": 1, "eval.every": 0}
_HOST = "The address to listen on. Any but loopback needs CALLGROVE_API_KEY."
_COLLECT = "Store clients' episodes in out=FOLDER."
_TRAIN = "Store clients' episodes, and train on them when a client asks."


def export(
    run: Model,
    out: Annotated[Path, Option(help="A new folder, or for gguf also a FILE.gguf.")],
    overrides: Overrides = None,
    format: Annotated[str | None, Option(help="hf (the default), adapter or gguf.")] = None,
    dtype: Annotated[str | None, Option(help=_DTYPES)] = None,
    push: Annotated[str | None, Option(metavar="OWNER/NAME", help="Upload it to the Hub.")] = None,
    public: Annotated[bool, Option("--public", help="Make a new repository public.")] = False,
    trust: Trust = False,
) -> Document:
    """Write a trained model for other programs, and check it against the trained one."""
    dtype = dtype and dtype.lower().replace("fp16", "f16")
    format = format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    wanted = exporting.Export(format.lower(), out.expanduser(), dtype, push, public)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its draft is removed.
    document = exporting.export(run, wanted, parse_overrides(overrides or []), trust=trust)
    same, checked = document["prompts"]["same"], document["prompts"]["checked"]
    base_kl = document["base_kl"]
    beside = "" if base_kl is None else f" (the base's is {base_kl:.1g})"
    say(
        f"In {document['dtype']}, its weights' KL divergence from the trained model is "
        f"{document['kl']:.1g}{beside}, and {same} of {checked} prompts are as in training."
    )
    show(document["url"] or document["path"])
    return document


def serve(
    model: Model,
    overrides: Overrides = None,
    host: Annotated[str, Option(help=_HOST)] = listening.LOOPBACK,
    port: Port = 8000,
    collect: Annotated[bool, Option("--collect", help=_COLLECT)] = False,
    train: Annotated[bool, Option("--train", help=_TRAIN)] = False,
    trust: Trust = False,
) -> None:
    """Serve a model through the OpenAI, Anthropic and Gemini APIs."""
    key, given = key_for(host), parse_overrides(overrides or [])
    _check_serving(given, collect=collect, train=train)
    defaults = _TRAINING_DEFAULTS if train else {} if collect else _INFERENCE_DEFAULTS
    config = Config(**merge(defaults, _with_run_settings(model, given, trust)), model=model)
    if config.offline or config.algorithm == "remax":
        raise InputError(f"Clients' episodes cannot serve {config.algorithm}. Choose another.")
    if config.optim.schedule != "constant":
        raise InputError("A service has no last step, so optim.schedule must be constant.")
    check_service(config, trains=train, collects=collect)
    listening.check_installed("callgrove serve")
    from callgrove.serving.service import serving

    with closing(listening.listen(host, port)) as listener:
        if train:
            serving.serve_and_train(config, listener, key, trust=trust)
        else:
            serving.serve(resolve(config, has_tasks=False), listener, key, collect=collect)


def _check_serving(given: dict[str, Any], *, collect: bool, train: bool) -> None:
    if unused := given.keys() & {"model", "data", "eval", "tasks_per_step", "steps"}:
        raise InputError(f"A server has no use for the setting `{min(unused)}`. Remove it.")
    if (collect or train) and "out" not in given:
        raise InputError("Name the folder to keep episodes in with out=FOLDER.")
    learning = {"algorithm", "advantage", "loss", "optim", "lora", "critic", "checkpoint"}
    if not train and (unused := given.keys() & (learning if collect else {*learning, "out"})):
        raise InputError(f"The setting `{min(unused)}` is for training. Add --train, or remove it.")


def _with_run_settings(model: str, given: dict[str, Any], trust: bool) -> dict[str, Any]:
    """Add a run's parser, loader and other policies. Its chat template comes with its weights."""
    if (found := run_behind(model)) is None:
        return given
    stored, own = Config(**found[0].settings()), model_settings(found[0], given, trust=trust)
    kept = {"lora": {"bits": stored.lora.bits}, "policies": teammates_of(stored, model)}
    return merge(kept, given) | {key: own[key] for key in ("parser", "load_model")}
