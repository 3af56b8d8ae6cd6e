"""Speaks SGLang's routes over a plain transformers model, since SGLang needs a GPU."""

import argparse
import math

import torch
import torch.distributed as dist
from peft import PeftModel
from plain_server import PlainServer, serve
from transformers import AutoModelForCausalLM


class Engine(PlainServer):
    def __init__(self, path):
        super().__init__(path)
        self.adapters, self.updating = {}, False

    def generate(self, input_ids, sampling_params, return_logprob, lora_path):
        settings = sampling_params
        own = self.model.generation_config.eos_token_id or []
        ids, logprobs, spans = self.decode(
            self.adapters[lora_path] if lora_path else None,
            input_ids,
            [] if settings["ignore_eos"] else [*settings["stop_token_ids"], *own],
            *(settings[key] for key in ("max_new_tokens", "temperature", "top_k", "sampling_seed")),
            settings.get("ebnf"),
        )
        entries = [[logprob, token, None] for logprob, token in zip(logprobs, ids, strict=True)]
        return {"meta_info": {"output_token_logprobs": entries, "weight_versions": spans}}

    def server_info(self):
        total = self.model.config.max_position_embeddings
        return vars(options) | {
            "version": "1.0.1",
            "max_req_len": total,
            "max_req_input_len": total - 6,
        }

    def model_info(self):
        return {"weight_version": self.label, "preferred_sampling_params": None}

    def pause_generation(self, mode):
        self.running.clear()

    def continue_generation(self):
        self.running.set()

    def release_memory_occupation(self):
        self.asleep = True

    def resume_memory_occupation(self):
        self.asleep = False

    def update_weights_from_disk(self, model_path, weight_version, flush_cache):
        with self.step:
            self.model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
            self.label = weight_version
        return {"success": not self.running.is_set()}

    def init_weights_update_group(
        self, master_address, master_port, rank_offset, world_size, group_name, backend
    ):
        # Through torch's own helper, as SGLang does, so that the store's prefixes are tested.
        store = dist.TCPStore(master_address, master_port, world_size)
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.group, _ = dist.distributed_c10d._new_process_group_helper(
            *(world_size, rank_offset, [], backend, dist.PrefixStore(group_name, store)),
            group_name=group_name,
            timeout=dist.constants.default_pg_timeout,
        )

    def begin_weight_update(self):
        self.updating = True

    def end_weight_update(self):
        self.updating = False

    def update_weights_from_distributed(
        self, names, dtypes, shapes, group_name, load_format, weight_version, flush_cache
    ):
        assert load_format == "flattened_bucket"
        dtypes = [getattr(torch, dtype) for dtype in dtypes]
        sizes = [math.prod(s) * dtype.itemsize for s, dtype in zip(shapes, dtypes, strict=True)]
        self.group.broadcast(bucket := torch.empty(sum(sizes), dtype=torch.uint8), 0).wait()
        parts = zip(names, dtypes, shapes, bucket.split(sizes), strict=True)
        self.load_weights((name, part.view(kind).view(shape)) for name, kind, shape, part in parts)
        self.label = weight_version
        return {"success": self.updating and not self.running.is_set()}

    def load_lora_adapter(self, lora_name, lora_path):
        base = AutoModelForCausalLM.from_pretrained(self.path)
        self.adapters[lora_name] = PeftModel.from_pretrained(base, lora_path)

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]


parser = argparse.ArgumentParser()
for flag in ("--model-path", "--host", "--port", "--grammar-backend"):
    parser.add_argument(flag)
parser.add_argument("--skip-tokenizer-init", action="store_true")
options, _ = parser.parse_known_args()
serve(Engine(options.model_path), options.host, options.port)
