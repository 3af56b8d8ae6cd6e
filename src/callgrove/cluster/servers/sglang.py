"""SGLang's flags and routes."""

import os

from callgrove.cluster.servers.commands import HOST
from callgrove.cluster.servers.server import Sampled, Server, shared_settings
from callgrove.cluster.transfer.buckets import Manifest
from callgrove.cluster.transfer.links import Link
from callgrove.errors import InputError
from callgrove.protocols import Request


class SglangServer(Server):
    name, oldest = "sglang", "1.0"
    version_route, weight_version_route, lora_route_prefix = "/server_info", "/model_info", ""
    grammar_flags = "--grammar-backend llguidance"

    def environment(self) -> dict[str, str]:
        return {
            "SGLANG_HOST_IP": HOST,  # Or it finds its address by a route to a public one.
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",  # Give logprobs after temperature.
            # It would turn this off, and NCCL fails between two processes that disagree on it.
            "NCCL_CUMEM_ENABLE": os.environ.get("NCCL_CUMEM_ENABLE", "1"),
        }

    def lengths(self) -> tuple[int, int]:
        info = self.get("/server_info")
        return info["max_req_input_len"], info["max_req_len"]

    def check_attached(self) -> None:
        if self.get("/model_info").get("preferred_sampling_params"):
            raise InputError(
                "The SGLang server adds sampling settings of its own, which the learner would not "
                "know of. Start it without --preferred-sampling-params."
            )

    def uses_llguidance(self) -> bool:
        info = self.get("/server_info")
        return info["grammar_backend"] == "llguidance" and not info["skip_tokenizer_init"]

    async def sample(self, request: Request, adapter: str | None) -> Sampled:
        settings = shared_settings(request) | {
            "max_new_tokens": request.max_tokens,
            "top_k": request.top_k or -1,
            "sampling_seed": request.seed,
            "ignore_eos": not request.stop_ids,  # It ignores `stop_token_ids` too.
            "no_stop_trim": True,
        }
        if request.constraint:  # The grammar has the thinking, so it is for the full reply.
            settings |= {"ebnf": request.constraint.grammar, "ebnf_full_assistant": True}
        body = {"input_ids": request.prompt_ids, "sampling_params": settings, "lora_path": adapter}
        info = (await self.ask("/generate", body | {"return_logprob": True}))["meta_info"]
        entries = info.get("output_token_logprobs") or ()
        ids, logprobs = [entry[1] for entry in entries], [entry[0] for entry in entries]
        return Sampled(ids, logprobs, info.get("weight_versions") or ())

    def pause(self) -> None:
        self.post("/pause_generation", {"mode": "retract"})

    def resume(self) -> None:
        self.post("/continue_generation")

    def load_folder(self, folder: str, weight_version: str) -> None:
        body = {"model_path": folder, "weight_version": weight_version, "flush_cache": True}
        self.post("/update_weights_from_disk", body)

    def join(self, link: Link) -> None:
        place = {"master_address": link.host, "master_port": link.port, "group_name": link.name}
        group = {"rank_offset": 1, "world_size": link.size, "backend": link.backend}
        self.post("/init_weights_update_group", place | group)

    def take_buckets(self, link: Link, manifest: Manifest, weight_version: str) -> None:
        self.post("/begin_weight_update")
        for contents in manifest:
            names, dtypes, shapes = zip(*contents, strict=True)
            body = {"names": names, "dtypes": dtypes, "shapes": shapes, "group_name": link.name}
            body |= {"load_format": "flattened_bucket", "weight_version": weight_version}
            last = contents is manifest[-1]
            self.post("/update_weights_from_distributed", {**body, "flush_cache": last})
        self.post("/end_weight_update")

    def sleep(self) -> None:
        self.post("/pause_generation", {"mode": "abort"})  # A rollout may have left a request.
        self.post("/release_memory_occupation")

    def wake(self) -> None:
        self.post("/resume_memory_occupation")
        self.resume()
