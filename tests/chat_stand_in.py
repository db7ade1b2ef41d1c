"""A stand-in for a chat API on loopback. `engines/test_chat_api.py` checks its replies against a real server's."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch


class ChatStandIn(ThreadingHTTPServer):
    """`interfere` sees each request's body first. It may return a status, or a status, a reply and headers."""

    request_queue_size = 512

    def __init__(self, model, tokenizer, interfere=lambda body: None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model, self.tokenizer, self.interfere, self.lock = model, tokenizer, interfere, threading.Lock()
        self.url, self.bodies, self.headers = f"http://127.0.0.1:{self.server_port}/v1", [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    @property
    def messages(self):
        return [body["messages"][0]["content"] for body in self.bodies]

    @torch.no_grad()
    def reply(self, body):
        settings = body.get("chat_template_kwargs", {})
        text = self.tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, tokenize=False, **settings
        )
        ids = self.tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
        top = self.model(ids).logits[0, -1].log_softmax(-1).topk(body["top_logprobs"])
        listed = [
            {"token": self.tokenizer.decode([token]), "logprob": log_prob}
            for log_prob, token in zip(top.values.tolist(), top.indices.tolist(), strict=True)
        ]
        return listing(listed, ids.shape[1])


def listing(listed, prompt_tokens=9):
    choice = {"message": {"role": "assistant", "content": listed[0]["token"]}, "finish_reason": "length", "index": 0}
    return {
        "choices": [choice | {"logprobs": {"content": [listed[0] | {"top_logprobs": listed}]}}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 1, "total_tokens": prompt_tokens + 1},
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.lock:
            server.bodies.append(body)
            server.headers.append({name.lower(): value for name, value in self.headers.items()})
        outcome = server.interfere(body) if self.path == "/v1/chat/completions" else 404
        if outcome is None:
            with server.lock:
                outcome = 200, server.reply(body), {}
        elif isinstance(outcome, int):
            error = {"message": f"Refused for {self.headers['Authorization']}"}
            outcome = outcome, {"error": error}, {"retry-after-ms": "1"}
        status, reply, headers = outcome
        content = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
