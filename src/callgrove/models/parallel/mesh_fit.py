"""Refuse, before any worker starts, a mesh or a server that this model cannot be laid out on."""

from itertools import product
from typing import Any

from callgrove.config import Config, Mesh
from callgrove.errors import InputError
from callgrove.models.metadata import layer_configs, load_architecture
from callgrove.records import MAIN


def check_parallelism(config: Config, *, training: bool) -> None:
    """Refuse a mesh or a `sampler.tensor` that cannot split one of the run's models."""
    if training:
        sharded = [config.of_policy(name).model for name in config.trained]
        if config.critic.model and not config.critic.gpus:
            sharded.append(config.critic.model)
        if config.teacher.model and not config.reference.gpus:
            sharded.append(config.teacher.model)
        for model in sharded:
            check_mesh(load_architecture(model), config.mesh)
    if config.samples and config.sampler.tensor > 1:
        for name in (MAIN, *config.policies):
            for layer in layer_configs(load_architecture(config.of_policy(name).model)):
                _check_servers(layer, config.sampler.tensor)


def _check_servers(text: Any, tensor: int) -> None:
    """Check that `tensor` divides the heads. A server would, but after the learner has loaded."""
    heads = getattr(text, "num_attention_heads", None) or tensor
    keys = getattr(text, "num_key_value_heads", None) or heads

    def divides(size: int) -> bool:
        return heads % size == 0 and (keys % size == 0 or size % keys == 0)

    if not divides(tensor):
        sizes = ", ".join(str(size) for size in (1, 2, 4, 8) if divides(size))
        raise InputError(
            f"sampler.tensor={tensor} does not divide this model's {heads} heads of queries and "
            f"{keys} of keys. Use one of {sizes}."
        )


def check_mesh(architecture: Any, mesh: Mesh) -> None:
    text, kind = architecture.get_text_config(), architecture.model_type

    def refuse(axis: str, reason: str) -> InputError:
        return InputError(
            f"mesh.{axis}={getattr(mesh, axis)} does not fit this model ({kind}): {reason}. "
            "Use mesh.shard, which fits any."
        )

    if mesh.tensor > 1:
        if not text.base_model_tp_plan:
            raise refuse("tensor", "transformers has no tensor-parallel plan for it")
        names: tuple[str, ...] = ("num_attention_heads", "num_key_value_heads")
        for layer, name in product(layer_configs(architecture), names):
            if (heads := getattr(layer, name, None)) and heads % mesh.tensor:
                raise refuse("tensor", f"its {name} is {heads}, which does not divide evenly")
    if mesh.expert > 1:
        if not text.base_model_ep_plan:
            raise refuse("expert", "it has no experts that transformers can spread")
        names = ("num_experts", "num_local_experts", "n_routed_experts")
        experts = next(filter(None, (getattr(text, name, None) for name in names)), 0)
        if experts % (ways := mesh.expert * mesh.tensor):
            raise refuse("expert", f"its {experts} experts do not divide among {ways} ranks")
    if mesh.pipeline > 1:
        parts = set(text.base_model_pp_plan or ())
        if text is not architecture or parts != {"embed_tokens", "layers", "norm"}:
            raise refuse("pipeline", "it is not a plain stack of layers")
        if getattr(text, "num_kv_shared_layers", 0):
            raise refuse("pipeline", "its layers share keys and values")
        if text.num_hidden_layers < mesh.pipeline:
            raise refuse("pipeline", f"it has only {text.num_hidden_layers} layers")
