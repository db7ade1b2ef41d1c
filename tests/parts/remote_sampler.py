"""A sampler whose model is elsewhere: only bytes and plain lists cross to it."""

import numpy as np
import torch
from safetensors.torch import load, save

from trl_induced_reward import Sample


class Server:
    """Stands in for an inference server."""

    def __init__(self, model):
        self.model, self.weights, self.uploads = model, None, 0

    def upload(self, weights):
        self.model.load_state_dict(load(weights))
        self.weights, self.uploads = weights, self.uploads + 1

    @torch.no_grad()
    def complete(self, prompt, limit, seed):
        ids, log_probs = [], []
        for uniform in np.random.default_rng(seed).random(limit, dtype=np.float32):
            probs = self.model(torch.tensor([prompt + ids])).logits[0, -1].softmax(-1)
            ids.append(int((probs.cumsum(0) <= uniform).sum()))
            log_probs.append(probs[ids[-1]].log().item())
            if ids[-1] == self.model.config.eos_token_id:
                break
        return ids, log_probs


class RemoteSampler:
    def __init__(self, server):
        self.server = server

    def sync(self, policy):
        self.server.upload(save(policy.state_dict()))

    def sample(self, prompts, decoding, seeds):
        replies = [
            self.server.complete(list(p), decoding.max_new_tokens, s) for p, s in zip(prompts, seeds, strict=True)
        ]
        return [Sample(tuple(ids), torch.tensor(log_probs)) for ids, log_probs in replies]

    def save(self, folder):
        (folder / "server.safetensors").write_bytes(self.server.weights)

    def load(self, folder):
        self.server.upload((folder / "server.safetensors").read_bytes())
