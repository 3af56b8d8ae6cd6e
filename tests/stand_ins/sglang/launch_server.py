"""Speaks SGLang's routes over a plain transformers model, since SGLang needs a GPU."""

import argparse
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import torch
import torch.distributed as dist
from peft import PeftModel
from transformers import AutoModelForCausalLM


class Engine:
    def __init__(self, path):
        self.path, self.model = path, AutoModelForCausalLM.from_pretrained(path)
        self.version, self.adapters, self.updating, self.asleep = "default", {}, False, False
        self.running, self.step = threading.Event(), threading.Lock()
        self.running.set()

    def generate(self, input_ids, sampling_params, return_logprob, lora_path):
        assert not self.asleep
        settings, ids, entries, versions = sampling_params, list(input_ids), [], []
        own = self.model.generation_config.eos_token_id or []
        stops = [] if settings["ignore_eos"] else [*settings["stop_token_ids"], *own]
        generator = torch.Generator().manual_seed(settings["sampling_seed"])
        top_k = settings["top_k"] if settings["temperature"] else 1
        output = None
        while len(entries) < settings["max_new_tokens"] and not (entries and ids[-1] in stops):
            self.running.wait()
            with self.step, torch.no_grad():
                model = self.adapters[lora_path] if lora_path else self.model
                cache = output.cache if versions[-1:] == [self.version] else None
                output = model(input_ids=torch.tensor([ids[-1:] if cache else ids]), cache=cache)
                logits = output.logits[0, -1]
                versions.append(self.version)
            logprobs = (logits / (settings["temperature"] or 1)).log_softmax(-1)
            kept = logprobs.topk(top_k if top_k > 0 else len(logprobs))
            ids.append(int(kept.indices[kept.values.exp().multinomial(1, generator=generator)]))
            entries.append([float(logprobs[ids[-1]]), ids[-1], None])
        spans = []
        for version, run in groupby(versions):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": version, "start": start, "end": start + len(list(run))})
        return {"meta_info": {"output_token_logprobs": entries, "weight_versions": spans}}

    def health(self):
        return {}

    def server_info(self):
        return {"version": "1.0.1"}

    def model_info(self):
        return {"weight_version": self.version, "preferred_sampling_params": None}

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
            self.version = weight_version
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
        self, names, dtypes, shapes, group_name, weight_version, flush_cache
    ):
        with self.step:
            for name, dtype, shape in zip(names, dtypes, shapes, strict=True):
                self.group.broadcast(
                    got := torch.empty(shape, dtype=getattr(torch, dtype)), 0
                ).wait()
                self.model.state_dict()[name].copy_(got)
            self.version = weight_version
        return {"success": self.updating and not self.running.is_set()}

    def load_lora_adapter(self, lora_name, lora_path):
        base = AutoModelForCausalLM.from_pretrained(self.path)
        self.adapters[lora_name] = PeftModel.from_pretrained(base, lora_path)

    def unload_lora_adapter(self, lora_name):
        del self.adapters[lora_name]


class Handler(BaseHTTPRequestHandler):
    def answer(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        reply = getattr(engine, self.path[1:])(**body) or {}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


parser = argparse.ArgumentParser()
for flag in ("--model-path", "--host", "--port"):
    parser.add_argument(flag)
options, _ = parser.parse_known_args()
engine = Engine(options.model_path)
ThreadingHTTPServer.request_queue_size = 512
ThreadingHTTPServer((options.host, int(options.port)), Handler).serve_forever()
