"""A stand-in for a vLLM server on loopback. `engines/test_vllm.py` checks its replies against a real one's."""

import json
import shutil
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from trl_induced_reward.functional import truncate_distribution
from trl_induced_reward.models.loading import load_model


class Refusal(Exception):
    pass


def on_vllm(server):
    """The settings of a run that samples on it."""
    return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}


class Checkpoint:
    """A model that, as in vLLM, knows its weights only by the names, shapes and types in its checkpoint."""

    def __init__(self, folder):
        self.folder, self.weights = folder, load_file(Path(folder) / "model.safetensors")

    def with_weights(self, weights):
        for name, weight in weights:
            if name not in self.weights and name.endswith("lm_head.weight"):  # it is tied
                continue
            if name not in self.weights or weight.shape != self.weights[name].shape or not weight.is_floating_point():
                raise Refusal(500, f"There is no {name} of {weight.dtype} and {weight.shape}")
            self.weights[name] = weight.float().clone()
        return self._model(self.weights)

    def with_adapter(self, folder):
        config, merged = json.loads((folder / "adapter_config.json").read_text()), dict(self.weights)
        if config["use_dora"] or config["modules_to_save"] or config["r"] > 16:
            raise Refusal(500, "vLLM does not support this adapter")
        adapter = load_file(folder / "adapter_model.safetensors")
        for key, down in adapter.items():
            name = key.removeprefix("base_model.model.").replace(".lora_A", "")
            if name in merged:  # any other is skipped without a word
                up = adapter[key.replace("lora_A", "lora_B")]
                merged[name] = merged[name] + up @ down * config["lora_alpha"] / config["r"]
        return self._model(merged)

    def _model(self, weights):
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(self.folder, folder, dirs_exist_ok=True)
            save_file(weights, Path(folder) / "model.safetensors")
            return load_model(folder, trust_remote_code=True)


class StandIn(ThreadingHTTPServer):
    """`statuses` are answered, one each, before any real reply. With `deaf` it accepts weights and ignores them.

    `spoil` may change each reply to /v1/completions, and `keys` are the Authorization headers that came.
    """

    request_queue_size = 512
    busy_resets = 0  # how many times it refuses to empty its prefix cache, as vLLM does while a request is running

    def __init__(self, folder, api_key=None, processed=True, adapters=False, deaf=False):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.models, self.lock = (
            str(folder),
            {str(folder): load_model(folder, trust_remote_code=True)},
            threading.Lock(),
        )
        self.api_key, self.processed, self.adapters, self.deaf = api_key, processed, adapters, deaf
        self.url, self.statuses, self.requests = f"http://127.0.0.1:{self.server_port}", [], []
        self.checkpoint, self.root, self.max_length, self.spoil, self.keys = (
            Checkpoint(folder),
            self.name,
            128,
            None,
            [],
        )
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def reply(self, path, body):
        if path == "/v1/models":
            cards = [{"id": name, "root": name, "parent": self.name, "max_model_len": None} for name in self.models]
            return {
                "data": [cards[0] | {"root": self.root, "parent": None, "max_model_len": self.max_length}, *cards[1:]]
            }
        if path == "/v1/completions":
            if body.get("prompt_logprobs", body.get("logprobs")) > 20:
                raise Refusal(400, "Requested prompt logprobs of more than max allowed: 20")
            prompts = body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]
            if max(map(len, prompts)) + body["max_tokens"] > self.max_length:
                raise Refusal(400, f"This model's maximum context length is {self.max_length} tokens.")
            work, model = self.score if "prompt_logprobs" in body else self.sample, self.models[body["model"]]
            reply = {"choices": [{"index": i, **work(model, prompt, body)} for i, prompt in enumerate(prompts)]}
            return self.spoil(reply) if self.spoil else reply
        if path == "/collective_rpc" and not self.deaf:
            files = Path(body["kwargs"]["weights_path"]).glob("*.safetensors")
            self.models[self.name] = self.checkpoint.with_weights(x for file in files for x in load_file(file).items())
        elif path == "/v1/load_lora_adapter" and self.adapters:
            self.models[body["lora_name"]] = self.checkpoint.with_adapter(Path(body["lora_path"]))
        elif path == "/v1/unload_lora_adapter":
            del self.models[body["lora_name"]]
        elif path == "/reset_prefix_cache":
            self.busy_resets -= 1
            return {"success": self.busy_resets < 0}
        elif path not in ("/health", "/collective_rpc"):
            raise Refusal(404, "Not Found")
        return {}

    def score(self, model, prompt, body):
        tables = model(torch.tensor([prompt]), use_cache=False).logits[0].log_softmax(-1)
        listed = [_top(table, body["prompt_logprobs"], token) for token, table in zip(prompt[1:], tables, strict=False)]
        return {"prompt_logprobs": [None] + [{i: {"logprob": x} for i, x in top.items()} for top in listed]}

    def sample(self, model, prompt, body):
        """It draws as the local sampler does, so that a run with either takes the same steps."""
        ids, tops = [], []
        for uniform in np.random.default_rng(body["seed"]).random(body["max_tokens"], dtype=np.float32):
            raw = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, -1]
            logits = raw.clone()
            for token, bias in body.get("logit_bias", {}).items():
                logits[int(token)] += bias
            logits = truncate_distribution(logits / (body["temperature"] or 1e-6), body["top_k"], body["top_p"])
            probs = logits.softmax(-1)
            ids.append(int((probs.cumsum(0) <= uniform * probs.sum()).sum()))
            reported = logits if self.processed and body["temperature"] else raw
            tops.append(_top(reported.log_softmax(-1), body["logprobs"], ids[-1]))
            if ids[-1] in body["stop_token_ids"]:
                break
        own = [top[token] for token, top in zip(ids, tops, strict=True)]
        named = [{f"token_id:{token}": x for token, x in top.items()} for top in tops]
        return {"token_ids": ids, "logprobs": {"token_logprobs": own, "top_logprobs": named}}


def _top(log_probs, count, token):
    ids, values = [token, *log_probs.topk(min(count, len(log_probs))).indices.tolist()], log_probs.tolist()
    return {i: values[i] for i in ids}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            with server.lock, torch.no_grad():
                server.requests.append((self.path, body))
                server.keys.append(self.headers.get("Authorization"))
                if server.statuses:
                    raise Refusal(server.statuses.pop(0), "busy")
                if server.api_key and self.path.startswith("/v1") and server.keys[-1] != f"Bearer {server.api_key}":
                    raise Refusal(401, "Unauthorized")
                status, reply = 200, server.reply(self.path, body)
        except Refusal as refusal:
            status, reply = refusal.args[0], {"error": {"message": refusal.args[1]}}
        if callable(reply):  # it writes its own
            return reply(self)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
