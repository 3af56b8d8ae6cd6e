"""Speaks vLLM's routes over a plain transformers model, and refuses to start where vLLM does."""

import argparse
import base64
import io
import pkgutil
import sys

import numpy as np
import torch
from plain_server import PlainServer, serve

CACHE_TOKENS = 2048


class Worker:
    device = torch.device("cpu")

    def reload_weights(self, weights_iterator):
        engine.load_weights(weights_iterator)


class Engine(PlainServer):
    def __init__(self, options):
        super().__init__(options.model)
        config = self.model.config
        if hasattr(config, "vision_config") and not options.language_model_only:
            raise ValueError("The multimodal processor needs the tokenizer that was skipped.")
        self.length = config.get_text_config().max_position_embeddings
        if options.max_model_len == "auto":
            self.length = min(self.length, CACHE_TOKENS)
        elif options.max_model_len:
            self.length = int(options.max_model_len)
        if self.length > CACHE_TOKENS:
            raise ValueError("The model's length is larger than the available KV cache memory.")
        extension = options.worker_extension_cls
        bases = (Worker, pkgutil.resolve_name(extension)) if extension else (Worker,)
        self.worker = type("Extended", bases, {})()

    def version(self):
        return {"version": "0.35.0"}

    def server_info(self, config_format):
        model = {"skip_tokenizer_init": options.skip_tokenizer_init}
        outputs = {"backend": options.backend}
        return {"vllm_config": {"model_config": model, "structured_outputs_config": outputs}}

    def v1_models(self):
        return {"data": [{"max_model_len": self.length}]}

    def inference_v1_generate(self, token_ids, sampling_params, model, reasoning_ended=None):
        settings = sampling_params
        assert len(token_ids) < self.length
        ids, logprobs, spans = self.decode(
            None,
            token_ids,
            settings["stop_token_ids"],
            min(settings["max_tokens"], self.length - len(token_ids)),
            *(settings[key] for key in ("temperature", "top_k", "seed")),
            settings.get("structured_outputs", {}).get("grammar"),
        )
        content = {"content": [{"logprob": logprob} for logprob in logprobs]}
        choice = {"token_ids": ids, "logprobs": content, "weight_versions": spans}
        if options.enable_return_routed_experts:
            first = settings["routed_experts_prompt_start"]
            choice["routed_experts"] = self.routed([*token_ids, *ids[:-1]], first)
        return {"choices": [choice]}

    def routed(self, ids, first):
        output = self.model(input_ids=torch.tensor([ids]), output_router_logits=True)
        best = torch.stack(output.router_logits, 1).topk(self.model.config.num_experts_per_tok)
        np.save(file := io.BytesIO(), best.indices[first:].byte().numpy())
        return base64.b64encode(file.getvalue()).decode()

    def pause(self, mode, clear_cache):
        self.running.clear()

    def reset_prefix_cache(self):
        return {"success": not self.running.is_set()}

    def resume(self):
        self.running.set()

    def collective_rpc(self, method, kwargs):
        assert not self.running.is_set()
        getattr(self.worker, method)(**kwargs)

    def update_weight_version(self, new_version):
        self.label = new_version

    def weight_info(self):
        return {"weight_version": self.label}


sys.modules["callgrove"] = None  # As in vLLM's own environment, importing it fails.
parser = argparse.ArgumentParser()
parser.add_argument("command")
parser.add_argument("model")
parser.add_argument("--language-model-only", action="store_true")
parser.add_argument("--enable-return-routed-experts", action="store_true")
parser.add_argument("--skip-tokenizer-init", action="store_true")
parser.add_argument("--structured-outputs-config.backend", dest="backend", default="auto")
for flag in ("--host", "--port", "--max-model-len", "--worker-extension-cls"):
    parser.add_argument(flag)
options, _ = parser.parse_known_args()
engine = Engine(options)
serve(engine, options.host, options.port)
