"""Two tasks that need tools, and tiny chat models for them.

An episode's shop is drawn at random, so only the tools know the answer. In "one call" the policy asks for an item's
price. In "two calls" it finds the item on a shelf, and then asks for that item's price.
"""

import json
import random
import string
import time
from itertools import cycle, islice
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

TASKS = ("one call", "two calls")
SHELVES, ITEMS, PRICES = ([f"{letter}{n}" for n in range(9)] for letter in "SIP")
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<call>{{ call.function | tojson }}</call>{% endfor %}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
CALL = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<assistant>",
    "fields": {
        "tool_calls": {**CALL, "transform": {"type": "function", "function": "{content}"}},
        "content": {"close": "<end>", "content": "text"},
    },
}


class Shop:
    delay = 0.0  # seconds for each call

    def reset(self, shop, asked, **_):
        draw = random.Random(shop)
        self.items = dict(zip(SHELVES, draw.sample(ITEMS, len(ITEMS)), strict=True))
        self.prices = dict(zip(ITEMS, draw.sample(PRICES, len(PRICES)), strict=True))
        self.answer = self.prices[self.items.get(asked, asked)]

    def find(self, key: str) -> str:
        """Find the item on a shelf.

        Args:
            key: The shelf.
        """
        time.sleep(self.delay)
        return self.items[key]

    def price(self, key: str) -> str:
        """Get an item's price.

        Args:
            key: The item.
        """
        time.sleep(self.delay)
        return self.prices[key]


def correct(completions, environments, **_):
    return [float(c[-1]["content"] == shop.answer) for c, shop in zip(completions, environments, strict=True)]


def rows(task, count, seed):
    draw = random.Random(seed)
    asked = islice(cycle(draw.sample(ITEMS if task == "one call" else SHELVES, len(ITEMS))), count)
    return [{"prompt": [{"role": "user", "content": a}], "asked": a, "shop": draw.getrandbits(31)} for a in asked]


def tokenizer():
    calls = [json.dumps({"name": name, "arguments": {"key": ""}})[:-3] for name in ("find", "price")]
    pieces = ["<unk>", *calls, '"}}', *SHELVES, *ITEMS, *PRICES, *string.printable[:95]]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0))
    backend.decoder = decoders.Fuse()
    made = PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", eos_token="<end>", pad_token="<pad>")
    made.add_tokens(["<user>", "<assistant>", "<tool>"], special_tokens=True)
    made.add_tokens(["<call>", "</call>"])
    made.chat_template, made.response_template = TEMPLATE, RESPONSE_TEMPLATE
    return made


def demonstration(row, author, draw):
    """An episode's messages by one of three authors.

    "good" is always right. "flawed" usually starts from a wrong key when asked for one of a third of the keys.
    "start" knows the form of an episode, and chooses every key and answer at random.
    """
    shop, key, messages = Shop(), row["asked"], []
    shop.reset(**row)
    keys = SHELVES if key in SHELVES else ITEMS
    if author == "flawed" and keys.index(key) % 3 == 0 and draw.random() < 0.9:
        key = keys[keys.index(key) + 1]
    for name, choices in [("find", SHELVES), ("price", ITEMS)][key in ITEMS :]:
        key = draw.choice(choices) if author == "start" else key
        call = {"type": "function", "function": {"name": name, "arguments": {"key": key}}}
        key = getattr(shop, name)(key)
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": key}]
    return [*messages, {"role": "assistant", "content": draw.choice(PRICES) if author == "start" else key}]


def model_by(author, task, cache: Path):
    """A model that was fine-tuned on the author's episodes. It is trained once, and kept in `cache`."""
    folder, words = cache / f"{task} {author}", tokenizer()
    if not folder.exists():
        width, steps = (48, 30) if author == "start" else (64, 300)
        shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
        ids = {"vocab_size": len(words), "eos_token_id": words.eos_token_id, "pad_token_id": words.pad_token_id}
        torch.manual_seed(0)
        model, draw = (
            AutoModelForCausalLM.from_config(LlamaConfig(**shape, **ids, bos_token_id=None, initializer_range=0.1)),
            random.Random(0),
        )
        optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        for step in range(steps):
            episodes = [row["prompt"] + demonstration(row, author, draw) for row in rows(task, 32, f"teacher {step}")]
            batch = words.apply_chat_template(episodes, return_tensors="pt", return_dict=True).input_ids
            model(batch, labels=batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
        model.save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
def accuracy(model, rows):
    """The share of greedy episodes that are right. It uses no trainer's code, so that all are measured alike."""
    words, shops = tokenizer(), [Shop() for _ in rows]
    chats = {i: list(row["prompt"]) for i, row in enumerate(rows)}
    for shop, row in zip(shops, rows, strict=True):
        shop.reset(**row)
    right, words.padding_side = 0, "left"
    for _ in range(3):
        options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
        batch = words.apply_chat_template(list(chats.values()), **options)
        written = model.eval().generate(**batch, max_new_tokens=6, do_sample=False, use_cache=True)
        for i, text in zip(list(chats), words.batch_decode(written[:, batch.input_ids.shape[1] :], True), strict=True):
            try:
                call = json.loads(text.removeprefix("<call>").removesuffix("</call>"))
                result = getattr(shops[i], call["name"])(**call["arguments"])
                chats[i] += [{"role": "assistant", "content": text}, {"role": "tool", "content": result}]
            except (ValueError, KeyError, TypeError):
                right += text == shops[i].answer
                del chats[i]
        if not chats:
            break
    return right / len(rows)
