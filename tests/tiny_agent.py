"""A tiny model with a chat template for tools, and a sampler that plays scripted episodes."""

import json
import string

import torch
from tiny import piece_tokenizer, plain_log_probs, synced, tiny_model

from trl_induced_reward import Sample

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}</s>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
ASKED = [{"prompt": [{"role": "user", "content": text}], "number": n} for n, text in enumerate("abcdefgh")]


def tool_tokenizer(tag="call", pieces=('{"name": "', '", "arguments": {', "}}", "double", "error")):
    tokenizer = piece_tokenizer([*pieces, *string.printable[:95]])
    tokenizer.add_tokens(["<user>", "<assistant>", "<tool>", "<system>"], special_tokens=True)
    tokenizer.add_tokens([f"<{tag}>", f"</{tag}>"])
    tokenizer.chat_template = TEMPLATE.replace("call>", f"{tag}>")
    call = {"open": f"<{tag}>", "close": f"</{tag}>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"close": "</s>", "content": "text"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "<assistant>", "fields": fields}
    return tokenizer


def agent_model(seed=0, tokenizer=None, positions=512):
    return tiny_model(seed=seed, vocab_size=len(tokenizer or tool_tokenizer()), max_position_embeddings=positions)


def double(x: int) -> int:
    """Double a number.

    Args:
        x: The number.
    """
    return 2 * x


def calls(name="double", tag="call", **arguments):
    return f"<{tag}>{json.dumps({'name': name, 'arguments': arguments})}</{tag}>"


def scripted(model, tokenizer, script):
    """A sampler that writes `script[k]` as an episode's reply number k, with the model's own probabilities.

    `script` may be a function of the seed that gives such a list.
    """

    @torch.no_grad()
    def sample(prompts, decoding, seeds=None):
        samples = []
        for prompt, seed in zip(prompts, seeds or [0] * len(prompts), strict=True):
            replies = script(seed) if callable(script) else script
            reply = replies[min(tokenizer.decode(prompt).count("<assistant>"), len(replies)) - 1]
            ids = tuple(tokenizer(reply + "</s>").input_ids)[: decoding.max_new_tokens]
            assert len(prompt) + decoding.max_new_tokens <= model.config.max_position_embeddings
            samples.append(Sample(ids, plain_log_probs(model, prompt, ids)))
        return samples

    return sample


def agent(folder, script, reward=None, data=ASKED, model=None, extra=None, **overrides):
    """A trainer whose behavior policy follows the script."""
    tokenizer, overrides = tool_tokenizer(), {"max_completion_length": 96, "collapse_guard": "off", **overrides}
    extra = {"processing_class": tokenizer, **({"tools": [double]} if extra is None else extra)}
    trainer = synced(folder, model or agent_model(), reward, data, extra=extra, **overrides)
    if script:
        trainer.sampler.sample = scripted(trainer.sampler.model.module, tokenizer, script)
    return trainer
