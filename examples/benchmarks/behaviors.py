"""Five behaviors to learn from demonstrations, each with a check that no method sees."""

import json
import random
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from transformers import pipeline

SENTIMENT_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REPLY_MODEL = "google/flan-t5-small"
OPENING, SIGN_OFF = "Thanks for writing in!", "Warm regards, the Help Desk."
STATEMENT_THEN_QUESTION = re.compile(r"[^.!?]+[.!] [^.!?]+\?")
THREE_STATEMENTS = re.compile(r"[^.!?]+[.!] [^.!?]+[.!] [^.!?]+[.!]")
HOUSE_STYLE = re.compile(rf"{re.escape(OPENING)} \S.* {re.escape(SIGN_OFF)}")
BEHAVIORS = ("positive", "negative", "question", "three_statements", "house_style")


class Behavior(NamedTuple):
    model: str
    demonstrations: list[dict]
    validation: list[dict]  # more demonstrations, by whose loss a user would choose among fine-tuning runs
    prompts: list[dict]  # for RL
    held_out: list[dict]  # people's texts. Their prompts are the ones measured on
    check: Callable[[list[dict]], list[bool]]


def read(path: Path) -> list[dict]:
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
    random.Random(0).shuffle(rows)
    return rows


def reviews(data: Path, split: str) -> list[dict]:
    """Film reviews of 6 to 20 words, whose first two are the prompt."""
    rows = [(row["text"].split(), row["label"]) for row in read(data / "sst2" / f"{split}.jsonl")]
    return [
        {"prompt": " ".join(words[:2]), "completion": " " + " ".join(words[2:]), "label": label}
        for words, label in rows
        if 6 <= len(words) <= 20
    ]


def replies(data: Path, split: str) -> list[dict]:
    """Replies of 7 to 14 words, one for each message of 5 to 14."""
    rows = {
        row["prompt"]: row["completion"]
        for row in read(data / "dailydialog" / f"{split}.jsonl")
        if 5 <= len(row["prompt"].split()) <= 14 and 7 <= len(row["completion"].split()) <= 14
    }
    return [{"prompt": f"Reply to this message: {prompt}", "completion": reply} for prompt, reply in rows.items()]


@cache
def sentiment_judge():
    return pipeline("text-classification", SENTIMENT_JUDGE)


def attribute(data: Path, split: str, model: str, label: int) -> Behavior:
    def check(rows: list[dict]) -> list[bool]:
        results = sentiment_judge()([row["prompt"] + row["completion"] for row in rows], batch_size=16)
        return [(result["label"] == "POSITIVE") == label for result in results]

    train = reviews(data, "train")  # the first 1,000 made the initial policy
    good = [row for row in train[2000:] if row["label"] == label]
    prompts = [{"prompt": row["prompt"]} for row in train[1000:2000]]
    return Behavior(model, good[:400], good[400:450], prompts, reviews(data, split)[:400], check)


def form(data: Path, split: str, pattern: re.Pattern, restyle: str = "{}") -> Behavior:
    def check(rows: list[dict]) -> list[bool]:
        return [bool(pattern.fullmatch(row["completion"].strip())) for row in rows]

    def in_form(rows: list[dict]) -> list[dict]:
        rows = [{**row, "completion": restyle.format(row["completion"])} for row in rows]
        return [row for row, passed in zip(rows, check(rows), strict=True) if passed]

    train, held_out = replies(data, "train"), replies(data, split)
    good, prompts = in_form(train[300:]), [{"prompt": row["prompt"]} for row in train[:300]]
    return Behavior(REPLY_MODEL, good[:100], good[100:150], prompts, held_out[:400], check)


def load_behavior(name: str, data: Path, split: str, review_model: str) -> Behavior:
    if name in ("positive", "negative"):
        return attribute(data, split, review_model, int(name == "positive"))
    if name == "house_style":
        return form(data, split, HOUSE_STYLE, f"{OPENING} {{}} {SIGN_OFF}")
    return form(data, split, {"question": STATEMENT_THEN_QUESTION, "three_statements": THREE_STATEMENTS}[name])
