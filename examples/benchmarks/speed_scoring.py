"""The scoring sides of the speed benchmark. Both sides start from text and end with a score for each row."""

import gc
import random

import torch
from measuring import CUDA, DEVICE, now, peak_mb, precision, resting_mb
from speed_models import QUESTIONS, small_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from trl_induced_reward import InducedRewardModel
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.protocols import Rollout, Tokens
from trl_induced_reward.rewards.adapters.alignment import align
from trl_induced_reward.rewards.teacher.chunks import Aligner
from trl_induced_reward.text.encoding import Encoder

CAUSAL, SEQ2SEQ = "distilbert/distilgpt2", "google-t5/t5-small"
BATCH_SIZES = (16, 64, 256) if CUDA else (1, 4, 16)


def text_maker():
    """Random words of the questions. Lengths are uniform in their logarithm: many short rows, and some long ones."""
    pool, generator = QUESTIONS.read_text().split(), random.Random(0)
    return lambda least, most: " ".join(generator.choices(pool, k=round(least * (most / least) ** generator.random())))


@torch.no_grad()
def padded_scores(model, tokenizer, rows, size: int) -> list[float]:
    def padded(sequences, value):
        return pad_sequence([torch.tensor(ids) for ids in sequences], True, value).to(DEVICE)

    scores = []
    for start in range(0, len(rows), size):
        prompts = tokenizer([prompt for prompt, _ in rows[start : start + size]]).input_ids
        texts = [completion for _, completion in rows[start : start + size]]
        targets = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts, add_special_tokens=False).input_ids]
        read = [p + t[:-1] for p, t in zip(prompts, targets, strict=True)]
        targets = [[-1] * (len(p) - 1) + t for p, t in zip(prompts, targets, strict=True)]
        logits = model(padded(read, 0), attention_mask=padded(read, -1) >= 0, use_cache=False).logits
        labels = padded(targets, -1)
        advantages = logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0].float() - logits.amax(-1).float()
        scores += (advantages * (labels >= 0)).sum(1).tolist()
    return scores


def time_scoring(name: str, rows, side: str, trial_rows: int) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(name)
    with precision():
        if side == "ours":
            reward = InducedRewardModel.from_pretrained(name, reduction="sum")
            reward(*zip(*rows[:trial_rows], strict=True))
            started = now()
            scores = reward(*zip(*rows, strict=True))
        else:
            model, times = load_model(name).to(DEVICE).eval(), {}
            rows = sorted(rows, key=lambda row: len("".join(row))) if "sorted" in side else rows
            trial = rows[(len(rows) - trial_rows) // 2 :][:trial_rows]
            for size in BATCH_SIZES[:1] + BATCH_SIZES:  # the first warms up
                started = now()
                padded_scores(model, tokenizer, trial, size)
                times[size] = now() - started
            best = min(times, key=times.get)
            started = now()
            scores = padded_scores(model, tokenizer, rows, best)
        seconds = now() - started
    tokens = sum(len(ids) + 1 for ids in tokenizer([text for _, text in rows], add_special_tokens=False).input_ids)
    return {
        "seconds": seconds,
        "tokens": tokens,
        "peak_mb": peak_mb(),
        "mean_score": sum(scores) / len(scores),
    }


def mixed_rows(side: str) -> dict:
    text = text_maker()
    rows = [(text(3, 40), " " + text(2, 24)) for _ in range(1000 if CUDA else 200)]
    return time_scoring(CAUSAL, rows, side, 256 if CUDA else 16)


def candidates(side: str) -> dict:
    text = text_maker()
    prompts = [text(200, 300) for _ in range(64 if CUDA else 2)]
    rows = [(prompt, " " + text(8, 24)) for prompt in prompts for _ in range(8)]
    return time_scoring(CAUSAL, rows, side, 64 if CUDA else 4)


def large_vocabulary() -> dict:
    """16 rows of 512 tokens with a vocabulary of 150,000, whose logits would take 4.9 GB."""
    tokenizer = AutoTokenizer.from_pretrained(SEQ2SEQ)
    model = small_model(tokenizer, 150_000, 128)
    reward = InducedRewardModel(model, tokenizer, reduction="sum")
    reward(["a"], ["the"])
    completions = [" ".join(random.Random(i).choices(["of", "and"], k=511)) for i in range(16)]
    rest, started = resting_mb(), now()
    tokens = sum(len(row.token_ids) for row in reward.score([f"row {i}" for i in range(16)], completions))
    return {"seconds": now() - started, "tokens": tokens, "peak_mb": peak_mb(), "rest_mb": rest}


def alignment(side: str) -> dict:
    """One completion of 4,096 tokens, between a causal model's tokenizer and an encoder-decoder's."""
    tokenizers = (AutoTokenizer.from_pretrained(name) for name in (CAUSAL, SEQ2SEQ))
    policy, teacher = (Encoder(small_model(each, len(each), 16), each) for each in tokenizers)
    teacher.max_length, ids = 10**5, policy.ids(text_maker()(4096, 4096))[:4096]
    rollout = Rollout({"prompt": "a"}, Tokens((), ids), torch.zeros(len(ids)), policy.decode(ids), True, None)
    ((_, theirs), spans), aligner = teacher.continued(rollout.row, rollout.text), Aligner(teacher, policy)
    gc.freeze()  # or a collection of everything imported may fall into so short a time
    started = now()
    if side == "rewards":
        align([1.0] * len(spans), spans, policy.spans(ids, rollout.text))
    else:
        aligner.states(rollout, theirs, [-1.0] * len(theirs), 0)
    return {"seconds": now() - started, "tokens": len(ids), "peak_mb": peak_mb()}
