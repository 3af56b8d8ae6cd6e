"""Start-up probes: the tree, our head and padding are used only if they give the model's logits."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from callgrove.errors import CallgroveError
from callgrove.models.media.families import SPEECH
from callgrove.models.model import TOLERANCE, Model
from callgrove.models.parallel.ranks import gathered
from callgrove.models.parallel.stages import MissingLayer, held_layers
from callgrove.models.tree.attention import (
    TREE_ATTENTION,
    Layout,
    UnsupportedAttention,
    tree_layout,
)
from callgrove.models.tree.recurrent import (
    Carried,
    Mix,
    Recurrence,
    keepers_of_state,
    put_mixers_on_tree,
    runs_of,
)
from callgrove.models.tree.trie import Ids, TokenTree, build_tree
from callgrove.util import private_apis
from callgrove.util.tracebacks import describe

_PROBE_TOKENS = 48
_ATTENDING = ("full_attention", "sliding_attention", "hybrid")
_RECURRING = ("linear_attention", "conv", "hybrid")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RopeLimits:
    """When a batch's longest row passes these lengths, transformers encodes every row anew."""

    steps: tuple[int, ...]
    """Past each of these, LongRoPE takes its other frequencies."""
    fixed_until: int | None
    """Past this, dynamic RoPE has frequencies of its own for each length."""

    def regime(self, length: int) -> tuple[int, ...]:
        """A key that is equal for lengths that have the same position encoding."""
        is_stretched = self.fixed_until is not None and length > self.fixed_until
        return sum(length > step for step in self.steps), length if is_stretched else 0


def rope_limits(architecture: Any) -> RopeLimits:
    config, steps, fixed_until = architecture.get_text_config(), [], None
    rope = getattr(config, "rope_parameters", None) or {}
    # A config has one set of RoPE parameters, or one for each type of layer.
    for settings in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        kind = settings.get("rope_type") or ""
        if kind == "longrope" or "long_mscale" in settings:  # Phi-MoE's scale steps with any kind.
            steps.append(settings["original_max_position_embeddings"])
        if "dynamic" in kind:
            fixed_until = config.max_position_embeddings
    return RopeLimits(tuple(steps), fixed_until)


def switch_to_tree(model: Model) -> None:
    """Switch tree attention on, or leave the model as it is and set its `flat_reason`."""
    own_attention = private_apis.attention_implementation(model.network)
    model.flat_reason = _ruled_out_by(model.network) or _unusual_head(model) or _probe(model)
    if model.ranks:  # Stages probe their own layers, and must agree.
        model.flat_reason = next(filter(None, model.ranks.gather(model.flat_reason)), None)
        for module in model.network.modules():  # An error may have left a layer gathered.
            if hasattr(module, "reshard"):
                module.reshard()
    if not model.on_tree:
        model.network.set_attn_implementation(own_attention)


@torch.no_grad()
def probe_head(model: Model) -> None:
    """Set `has_plain_head`, which lets the flat path compute logits in slices."""
    ids = np.random.default_rng(0).integers(model.vocabulary, size=6)
    own = model.flat_logits(ids, len(ids))[0]
    if model.network.base_model is not model.network and not _unusual_head(model):
        ours = model.with_root_weights(lambda: model.head(model.flat_hidden(ids)))
        model.has_plain_head = ours.shape == own.shape and (
            ours.is_meta or torch.allclose(ours, own, atol=1e-6)
        )


@torch.no_grad()
def probe_padding(model: Model) -> None:
    """Set `pads_exactly`, if a short row at the end of a batch gives what it gives alone.

    That position exposes experts with a capacity, statistics over the batch, and looking ahead.
    Rows are padded on the right with no mask, so recurrent layers, which ignore masks, are exact.
    """
    if model.device.type == "meta":  # There are no values to compare.
        model.pads_exactly = True
        return
    limits = rope_limits(model.network.config)
    width = min(_PROBE_TOKENS, *limits.steps, limits.fixed_until or _PROBE_TOKENS)
    tokens_BT = np.random.default_rng(0).integers(model.vocabulary, size=(3, width))
    length = (width + 1) // 2
    tokens_BT[-1, length:] = 0
    alone = _last_row(model, tokens_BT[-1:, :length], length)
    exact = _close(model, _last_row(model, tokens_BT, length), alone)
    model.pads_exactly = all(model.ranks.gather(exact)) if model.ranks else exact
    if not model.pads_exactly:
        _log.warning(
            "What the model gives for a sequence changes with the rest of its batch, so the "
            "learner takes one sequence at a time, which is slow."
        )


def _ruled_out_by(network: Any) -> str | None:
    """A reason to run flat that the config shows and a short probe could miss."""
    config = network.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or ())
    if others := layers - {*_ATTENDING, *_RECURRING, "mlp", "moe"}:
        return f"it has {', '.join(sorted(others))} layers"
    limits = rope_limits(network.config)
    if limits.steps or limits.fixed_until:
        return "its position encoding depends on the sequence's length"
    # These say no for vLLM's sake, though their attention does use it. The probe will tell.
    is_exempt = not layers.isdisjoint(_RECURRING) or network.config.model_type in SPEECH
    if not network.is_backend_compatible() and not is_exempt:
        return "it does not use transformers' attention interface"
    return None


@torch.no_grad()
def _unusual_head(model: Model) -> str | None:
    """The sampler calls the head and the learner reads its weights, so the two must agree."""
    head = model.network.get_output_embeddings()
    if model.scalar or isinstance(head, MissingLayer):
        return None

    def calling_equals_reading() -> bool:
        hidden = torch.arange(head.in_features).sin()[None].to(model.device, head.weight.dtype)
        read = torch.nn.functional.linear(hidden, *map(gathered, (head.weight, head.bias))).float()
        return _close(model, head(hidden), read)

    is_linear = type(head).forward is torch.nn.Linear.forward
    plain = is_linear and model.with_root_weights(calling_equals_reading)
    return None if plain else "its head is not a plain linear layer"


@torch.no_grad()
def _probe(model: Model) -> str | None:
    prefix, left, right = np.random.default_rng(0).integers(model.vocabulary, size=(3, 6))
    sequences = [np.concatenate([prefix, left]), np.concatenate([prefix, right]), right]
    flat = torch.cat([_own_outputs(model, ids) for ids in sequences])
    head = (lambda hidden: hidden.float()) if model.scalar else model.head

    model.network.set_attn_implementation(TREE_ATTENTION)
    tree = build_tree(sequences)
    mixers = put_mixers_on_tree(model.network) if _layers_of(model, _RECURRING) else []

    def agrees(layout: Layout) -> bool:
        logits = head(model.tree_hidden(tree.tokens, tree.positions, layout))
        return _close(model, logits[model.tensor(np.concatenate(tree.paths))], flat)

    # The model is judged without the compiler, so that a fault of that is never taken for its own.
    layout = tree_layout(tree, model.device)
    watch = _MixerWatch(tree, model.device)
    plain = replace(layout, flex=None, windows=[], recur=watch)
    reason: str | None = model.with_root_weights(
        lambda: _flat_reason(model, plain, agrees, lambda: watch.fault(model, mixers))
    )
    model.state_bytes = 0 if reason else sum(watch.sizes.values())
    if reason is None and layout.flex:
        model.with_root_weights(lambda: _check_kernel(layout, agrees))
    return reason


class _MixerWatch:
    """Runs the probe's recurrent layers, and notes what close logits could hide."""

    def __init__(self, tree: TokenTree, device: torch.device) -> None:
        self._runs = list(runs_of(tree, range(len(tree.tokens)), least=0))
        self._device, self._forgets = device, False
        self.sizes: dict[nn.Module, int] = {}

    def __call__(self, mixer: nn.Module, mix: Mix, hidden_1ND: Tensor) -> Tensor:
        mix(hidden_1ND, cache := Carried({}))
        self.sizes[mixer] = sum(part.nbytes for part in cache.state.values())
        if not hidden_1ND.is_meta:
            usual = mix(hidden_1ND, Carried(cache.state))
            for key, part in cache.state.items():
                changed = mix(hidden_1ND, Carried(cache.state | {key: part + 1}))
                self._forgets |= torch.equal(changed, usual) and bool(usual.any())
        return Recurrence(self._runs, self._device, {})(mixer, mix, hidden_1ND)

    def fault(self, model: Model, mixers: Sequence[nn.Module]) -> str | None:
        if self._forgets:
            return "its recurrent layers cannot go on from a state with several tokens"
        if len(self.sizes) < max(len(mixers), len(_layers_of(model, _RECURRING))):
            return "the tree does not reach its recurrent layers"
        others = set(keepers_of_state(model.network)) - set(mixers) if mixers else ()
        if names := {type(one).__name__ for one in others if not hasattr(one, "is_causal")}:
            return f"its {min(names)} keeps a state of its own"
        return None


def _layers_of(model: Model, kinds: Collection[str]) -> list[int]:
    """This rank's layers of these kinds."""
    config = model.network.config.get_text_config()
    layers = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [layer for layer in held_layers(model.network) if layers[layer] in kinds]


def _flat_reason(
    model: Model,
    layout: Layout,
    agrees: Callable[[Layout], bool],
    fault: Callable[[], str | None],
) -> str | None:
    """Why the tree fails, if it does. Errors are caught here so that FSDP's pass ends as usual."""
    attended = []

    def note(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        attended.append(layer)
        return key, value

    layout.store = note
    try:
        is_equal = agrees(layout)
    except UnsupportedAttention as error:
        return str(error)
    except (torch.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError):
        raise  # These say nothing of the model.
    except (TypeError, ValueError, AttributeError, RuntimeError) as error:
        return f"it failed on a small tree ({error})"
    if len(set(attended)) < len(attended):  # Keys and values are stored by the layer's number.
        return "it runs a layer more than once"
    windows = _windows(model.network.config.get_text_config())
    if layout.windows != [windows[layer] for layer in _layers_of(model, _ATTENDING)]:
        return "its layers do not attend as its config says"
    return fault() or (None if is_equal else "on a small tree its logits differ from its own")


def _check_kernel(layout: Layout, agrees: Callable[[Layout], bool]) -> None:
    advice = "It needs Triton and a C compiler. tree=false trains without it, and more slowly."
    try:
        is_equal = agrees(layout)
    except (CallgroveError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise CallgroveError(f"FlexAttention failed: {describe(error)}\n{advice}") from error
    if not is_equal:
        raise CallgroveError(
            f"In torch {torch.__version__}, FlexAttention's kernel gives other logits than the "
            "model's own attention. Try another torch, or set tree=false."
        )


def _close(model: Model, found: Tensor, expected: Tensor) -> bool:
    if found.is_meta:  # A rehearsal has no values, so it leaves this check to the run.
        return True
    return bool((found - expected).norm() <= TOLERANCE[model.dtype] * expected.norm())


def _own_outputs(model: Model, ids: Ids) -> Tensor:
    if model.scalar:  # A new head gives zeros, which would hide any difference.
        return model.with_root_weights(lambda: model.flat_hidden(ids)).float()
    return model.flat_logits(ids, len(ids))[0]


def _last_row(model: Model, tokens_BT: Ids, length: int) -> Tensor:
    """The outputs that the learner would read for the first `length` tokens of the last row."""
    if model.scalar or model.has_plain_head:
        return model.with_root_weights(lambda: model.batch_hidden(tokens_BT))[-1, :length].float()
    return model.batch_logits(tokens_BT, tokens_BT[:-1].size + np.arange(length))


def _windows(config: Any) -> list[int | None]:
    # A model that applies its window only through the mask would lose it on the tree.
    window = getattr(config, "sliding_window", None)
    layers = getattr(config, "layer_types", None)
    if layers is None:
        return [window] * int(config.num_hidden_layers)
    return [window if layer == "sliding_attention" else None for layer in layers]
