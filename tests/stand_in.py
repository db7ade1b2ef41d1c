"""A stand-in for a vLLM server on loopback. `engines/test_vllm.py` checks its replies against a real one's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from peft import PeftModel
from safetensors.torch import load_file

from trl_induced_reward.functional import truncate_distribution
from trl_induced_reward.models.loading import load_model


class Refusal(Exception):
    pass


class StandIn(ThreadingHTTPServer):
    """`statuses` are answered, one each, before any real reply. With `deaf` it accepts weights and ignores them."""

    request_queue_size = 512

    def __init__(self, folder, api_key=None, processed=True, adapters=False, deaf=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.models, self.lock = str(folder), {str(folder): load_model(folder)}, threading.Lock()
        self.api_key, self.processed, self.adapters, self.deaf = api_key, processed, adapters, deaf
        self.url, self.statuses, self.requests = f"http://127.0.0.1:{self.server_port}", [], []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reply(self, path, body):
        if path == "/v1/models":
            cards = [{"id": name, "root": name, "parent": self.name, "max_model_len": None} for name in self.models]
            return {"data": [cards[0] | {"parent": None, "max_model_len": 128}, *cards[1:]]}
        if path == "/v1/completions":
            if body.get("prompt_logprobs", 0) > 20:
                raise Refusal(400, "Requested prompt logprobs of more than max allowed: 20")
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            if max(map(len, prompts)) + body["max_tokens"] > 128:
                raise Refusal(400, "This model's maximum context length is 128 tokens.")
            work = self.score if "prompt_logprobs" in body else self.sample
            return {
                "choices": [{"index": i, **work(self.models[body["model"]], p, body)} for i, p in enumerate(prompts)]
            }
        if path == "/collective_rpc" and not self.deaf:
            for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                self.models[self.name].load_state_dict(load_file(file), strict=False)
        elif path == "/v1/load_lora_adapter" and self.adapters:
            self.models[body["lora_name"]] = PeftModel.from_pretrained(load_model(self.name), body["lora_path"])
        elif path == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        elif path not in ("/health", "/collective_rpc", "/reset_prefix_cache"):
            raise Refusal(404, "Not Found")
        return {}

    def score(self, model, prompt, body):
        tables = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        listed = [
            {token, *table.topk(min(body["prompt_logprobs"], len(table))).indices.tolist()}
            for token, table in zip(prompt[1:], tables, strict=False)
        ]
        return {
            "prompt_logprobs": [None]
            + [{i: {"logprob": table[i].item()} for i in ids} for ids, table in zip(listed, tables, strict=False)]
        }

    def sample(self, model, prompt, body):
        """It draws as the local sampler does, so that a run with either takes the same steps."""
        ids, log_probs = [], []
        for uniform in np.random.default_rng(body["seed"]).random(body["max_tokens"], dtype=np.float32):
            logits = model(torch.tensor([prompt + ids])).logits[0, -1]
            probs = truncate_distribution(logits / (body["temperature"] or 1e-6), body["top_k"], body["top_p"]).softmax(
                -1
            )
            ids.append(int((probs.cumsum(0) <= uniform * probs.sum()).sum()))
            log_probs.append((probs if self.processed else logits.softmax(-1))[ids[-1]].log().item())
            if ids[-1] in body["stop_token_ids"]:
                break
        return {"token_ids": ids, "logprobs": {"token_logprobs": log_probs}}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            with server.lock, torch.no_grad():
                server.requests.append((self.path, body))
                if server.statuses:
                    raise Refusal(server.statuses.pop(0), "busy")
                if server.api_key and self.headers.get("Authorization") != f"Bearer {server.api_key}":
                    raise Refusal(401, "Unauthorized")
                status, reply = 200, server.reply(self.path, body)
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
