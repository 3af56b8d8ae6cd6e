"""vLLM's flags and routes."""

import base64
import io
import os
import shutil
from functools import cached_property
from typing import Any

import numpy as np

from callgrove.chat.image_places import MediaFormat, collapsed
from callgrove.chat.media import data_url
from callgrove.cluster.servers.commands import (
    HOST,
    TEXT_ONLY,
    VLLM_EXTENSION,
    VLLM_LOGPROBS,
    given_flags,
)
from callgrove.cluster.servers.server import Sampled, Server, shared_settings
from callgrove.cluster.transfer import shared_memory
from callgrove.cluster.transfer.buckets import Manifest
from callgrove.cluster.transfer.links import Link
from callgrove.errors import InputError
from callgrove.models.chats import load_chat
from callgrove.models.metadata import load_architecture
from callgrove.protocols import Request
from callgrove.records import Media


class VllmServer(Server):
    name, oldest = "vllm", "0.35"
    version_route, weight_version_route, lora_route_prefix = "/version", "/weight_info", "/v1"
    grammar_flags = "--structured-outputs-config.backend guidance"

    def environment(self) -> dict[str, str]:
        env = {
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": HOST,  # Or it finds its address by a route to a public one.
        }
        if self.role.link == "memory":
            # Its Python has no callgrove, and must see none of the packages that lie beside ours.
            (folder := self.role.scratch / f"extension-{self.index}").mkdir(exist_ok=True)
            shutil.copyfile(shared_memory.__file__, folder / f"{VLLM_EXTENSION}.py")
            paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
            env["PYTHONPATH"] = os.pathsep.join(paths)
        return env

    def lengths(self) -> tuple[int, int]:
        total = self.get("/v1/models")["data"][0]["max_model_len"]
        return total - 1, total

    def check_attached(self) -> None:
        settings = self.get("/server_info", config_format="json")["vllm_config"]["model_config"]
        if settings["logprobs_mode"] != VLLM_LOGPROBS:
            raise InputError(
                f"The vLLM server gives {settings['logprobs_mode']}, which are not what the "
                f"learner computes. Start it with --logprobs-mode {VLLM_LOGPROBS}."
            )

    def uses_llguidance(self) -> bool:
        settings = self.get("/server_info", config_format="json")["vllm_config"]
        is_chosen = settings["structured_outputs_config"]["backend"] == "guidance"
        return is_chosen and not settings["model_config"]["skip_tokenizer_init"]

    async def sample(self, request: Request, adapter: str | None) -> Sampled:
        if 0 < request.temperature < 0.01:
            raise InputError("vLLM would raise a temperature under 0.01 to that. Use 0 or more.")
        settings = shared_settings(request) | {
            "max_tokens": request.max_tokens,
            "top_k": request.top_k,
            "seed": request.seed,
            "ignore_eos": True,  # Or it adds the model's own to those.
            "logprobs": 0,
            "detokenize": False,
        }
        # It has no way to leave the experts out, but can leave out those of the prompt.
        first = request.experts_from
        settings["routed_experts_prompt_start"] = (
            len(request.prompt_ids) - 1 if first is None else first
        )
        body: dict[str, Any] = {"token_ids": request.prompt_ids, "model": adapter}
        body["sampling_params"] = settings
        if request.constraint:
            settings["structured_outputs"] = {"grammar": request.constraint.grammar}
            body["reasoning_ended"] = True  # The grammar has the thinking, so it must not wait.
        if request.images:
            body |= self._with_media(request)
        answer = await self.ask("/inference/v1/generate", body)
        if request.images and answer["usage"]["prompt_tokens"] != len(request.prompt_ids):
            raise InputError(
                f"vLLM makes {answer['usage']['prompt_tokens']} tokens of a prompt that the "
                f"learner reads as {len(request.prompt_ids)}. Give it the run's `vision` settings "
                "with --mm-processor-kwargs in sampler.args, or remove sampler.engine."
            )
        (choice,) = answer["choices"]
        logprobs = [entry["logprob"] for entry in (choice["logprobs"] or {}).get("content") or ()]
        routed = None if first is None else choice.get("routed_experts")
        experts = np.load(io.BytesIO(base64.b64decode(routed))) if routed else None
        spans = choice.get("weight_versions") or ()
        return Sampled(choice["token_ids"] or (), logprobs, spans, experts)

    def check_takes_media(self) -> None:
        if not self.config.sampler.url and TEXT_ONLY not in given_flags(self.config.sampler.args):
            raise InputError(
                "vLLM is started for text alone. For images or sounds, set "
                "sampler.args=--no-language-model-only."
            )

    def _with_media(self, request: Request) -> dict[str, Any]:
        items, form = collapsed(request.prompt_ids, request.images, self._media), self._media
        parts = [
            {"type": f"{one.kind}_url", "url": data_url(one), "uuid": one.digest}
            for one in items
            if isinstance(one, Media)
        ]
        if self._expands_placeholders:
            ids = [form.placeholder if isinstance(one, Media) else one for one in items]
        else:
            ids = [form.placeholder if token < 0 else token for token in request.prompt_ids]
        return {"token_ids": ids, "content_parts": parts}

    @cached_property
    def _expands_placeholders(self) -> bool:
        """For Voxtral, vLLM leaves that to Mistral's tokenizer, which is not run on ids."""
        return bool(load_architecture(self.config.model).model_type != "voxtral")

    @cached_property
    def _media(self) -> MediaFormat:
        form = load_chat(self.config)[0].media
        assert form
        return form

    def pause(self) -> None:
        self.post("/pause", mode="keep", clear_cache=True)

    def resume(self) -> None:
        # Loading weights does not reset the cache, and `clear_cache` is deprecated.
        self.post("/reset_prefix_cache")
        self.post("/resume")

    def load_folder(self, folder: str, weight_version: str) -> None:
        self._load_with("reload_weights", weight_version, weights_path=folder)

    def join(self, link: Link) -> None:
        if link.backend == "memory":  # Its workers connect for each transfer.
            return
        unique = base64.b64encode(link.nccl_id).decode()
        group = {"rank_offset": 1, "world_size": link.size, "nccl_unique_id_b64": unique}
        # It cuts an update into chunks of this size, so each of our buckets is one chunk.
        packing = {"packed": True, "packed_buffer_size_bytes": link.buffer_bytes}
        self.post("/init_weight_transfer_engine", {"init_info": group | packing})

    def take_buckets(self, link: Link, manifest: Manifest, weight_version: str) -> None:
        if link.backend == "memory":
            return self._load_with("receive_from_callgrove", weight_version, address=link.host)
        self.post("/start_weight_update")
        for contents in manifest:
            names, dtypes, shapes = zip(*contents, strict=True)
            tensors = {"names": names, "dtype_names": dtypes, "shapes": shapes}
            self.post("/update_weights", {"update_info": tensors})
        self.post("/finish_weight_update", {"weight_version": weight_version})

    def sleep(self) -> None:
        self.post("/sleep", level=1)  # The weights go to host memory.

    def wake(self) -> None:
        self.post("/wake_up")

    def _load_with(self, method: str, weight_version: str, **arguments: str) -> None:
        """Have each of vLLM's workers call a method that loads weights."""
        self.post("/collective_rpc", {"method": method, "kwargs": arguments})
        self.post("/update_weight_version", {"new_version": weight_version})
