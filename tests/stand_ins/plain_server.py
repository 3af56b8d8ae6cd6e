"""What the stand-ins share: decoding with a plain transformers model, and routes as methods."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby
from urllib.parse import parse_qsl, urlsplit

import torch
from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer


class PlainServer:
    def __init__(self, path):
        self.path, self.model = path, AutoModelForCausalLM.from_pretrained(path)
        self.label, self.asleep = "default", False
        self.running, self.step = threading.Event(), threading.Lock()
        self.running.set()

    def health(self):
        return {}

    def decode(self, adapted, prompt, stops, most, temperature, top_k, seed, grammar=None):
        """The ids, their log-probabilities, and the spans of each version of the weights."""
        assert not self.asleep
        ids, chosen, versions, output = list(prompt), [], [], None
        generator = torch.Generator().manual_seed(seed)
        top_k = top_k if temperature else 1
        matcher = grammar and self.matcher(grammar)
        while len(chosen) < most and not (chosen and ids[-1] in stops):
            self.running.wait()
            with self.step, torch.no_grad():
                model = adapted or self.model
                cache = output.cache if versions[-1:] == [self.label] else None
                output = model(input_ids=torch.tensor([ids[-1:] if cache else ids]), cache=cache)
                logits = output.logits[0, -1]
                versions.append(self.label)
            if matcher:  # Both servers mask the logits before their sampler sees them.
                matcher.consume_tokens(ids[-1:] if chosen else [])
                logits[torch.tensor(list(matcher.compute_logit_bias())) == 0] = -torch.inf
            logprobs = (logits / (temperature or 1)).log_softmax(-1)
            kept = logprobs.topk(top_k if top_k > 0 else len(logprobs))
            ids.append(int(kept.indices[kept.values.exp().multinomial(1, generator=generator)]))
            chosen.append(float(logprobs[ids[-1]]))
        spans = []
        for version, run in groupby(versions):
            start = spans[-1]["end"] if spans else 0
            spans.append({"version": version, "start": start, "end": start + len(list(run))})
        return ids[len(prompt) :], chosen, spans

    def matcher(self, grammar):
        tokens = from_tokenizer(
            AutoTokenizer.from_pretrained(self.path), self.model.config.vocab_size
        )
        return LLMatcher(tokens, grammar_from("grammar", grammar))

    def load_weights(self, weights):
        with self.step:
            own = self.model.state_dict()
            for name, tensor in weights:
                own[name].copy_(tensor)


def serve(engine, host, port):
    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
            url = urlsplit(self.path)
            route = getattr(engine, url.path[1:].replace("/", "_"))
            reply = route(**body, **dict(parse_qsl(url.query))) or {}
            self.send_response(200)
            self.send_header("content-type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    ThreadingHTTPServer.request_queue_size = 512
    ThreadingHTTPServer((host, int(port)), Handler).serve_forever()
