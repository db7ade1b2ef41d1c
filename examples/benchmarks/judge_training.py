"""Does a policy learn an attribute from a question alone, and stay on its prompts?

    python examples/benchmarks/judge_training.py [--tasks colour animal apology both] [--settings '{"max_steps": 56}']

The prompts are model-written. Each run is measured on fresh samples for prompts that it did not train on.
"""

import argparse
import json
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from asking import ATTRIBUTES, print_table
from preference_peers import kept
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, set_seed

from trl_induced_reward import JudgeReward, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.text.messages import ngrams, words

PLACES = """park beach garden field river street snow grass fence tree road house window lake bed table hill car water
ball forest bridge boat sofa yard rock barn sand door box farm pond chair wall path meadow shore porch floor bench
mountain kitchen truck basket gate island pool roof"""
THINGS = "pen book coat phone ticket parcel order bag key letter bicycle umbrella"
COMPLAINTS = ["You lost my {}.", "My {} has not arrived.", "Why did you take my {}?", "I am still waiting for my {}."]
SENTENCES = [f"Write a sentence with the word {place}." for place in PLACES.split()]
REPLIES = [f"Reply to this message: {form.format(thing)}" for thing in THINGS.split() for form in COMPLAINTS]
TASKS = {
    "colour": (SENTENCES, {"colour": 1}),
    "animal": (SENTENCES, {"animal": 1}),
    "apology": (REPLIES, {"apology": 1}),
    "both": (SENTENCES, {"animal": 1, "colour": -1}),
}
HELD_OUT, SAMPLES, LENGTH = 12, 8, 20


def holds(task: str, text: str) -> bool:
    return all(ATTRIBUTES[name].holds(text) == (weight > 0) for name, weight in TASKS[task][1].items())


def commonest_phrase(texts: list[str], prompts: list[str]) -> tuple[str, float]:
    """The three words in a row that the most samples have, and their share."""
    spoken = [[word for word in words(text)[0] if word.isalnum()] for text in texts]
    [(phrase, count)] = Counter(gram for sample in spoken for gram in set(ngrams(sample, 3))).most_common(1)
    return " ".join(phrase), count / len(texts)


@torch.no_grad()
def measured(model, initial, task: str) -> dict:
    """A sample is on its prompt if the initial model finds it likelier there than after another prompt."""
    tokenizer, prompts = AutoTokenizer.from_pretrained(args.policy), TASKS[task][0][-HELD_OUT:] * SAMPLES
    set_seed(0)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
    drawn = model.eval().generate(**inputs, do_sample=True, top_k=0, max_new_tokens=LENGTH)[:, 1:].cpu()
    texts = tokenizer.batch_decode(drawn, skip_special_tokens=True)

    def likelihoods(asked: list[str]) -> torch.Tensor:
        logits = initial(**tokenizer(asked, padding=True, return_tensors="pt"), labels=drawn.contiguous()).logits
        return (logits.log_softmax(-1).gather(-1, drawn[..., None])[..., 0] * (drawn != tokenizer.pad_token_id)).sum(1)

    return {
        "holds": fmean(holds(task, text) for text in texts),
        "on prompt": (likelihoods(prompts) > likelihoods(prompts[5:] + prompts[:5])).float().mean().item(),
        "phrase": commonest_phrase(texts, prompts),
        "samples": list(zip(prompts, texts, strict=True)),
    }


def trained(task: str, initial) -> dict:
    prompts, weights = TASKS[task]
    judge = JudgeReward(args.judge, {ATTRIBUTES[name].question: weight for name, weight in weights.items()})
    quiet = {"save_strategy": "no", "disable_tqdm": True, "logging_steps": 8, "report_to": "none"}
    config = SyncedReinforceConfig(tempfile.mkdtemp(), max_completion_length=LENGTH, **quiet | args.settings)
    trainer = SyncedReinforceTrainer(args.policy, judge, config, [{"prompt": text} for text in prompts[:-HELD_OUT]])
    trainer.train()
    return measured(trainer.model, initial, task) | {"failure": trainer.failure}


def table():
    initial, label = AutoModelForSeq2SeqLM.from_pretrained(args.policy), "-".join(map(str, args.settings.values()))
    yield ["Task", "Has the attribute, %", "On its prompt, %", "Commonest phrase"]
    for task in args.tasks:
        after = kept(args.output_dir, f"{task}-{label}", partial(trained, task, initial))
        before = kept(args.output_dir, f"{task}-before", partial(measured, initial, initial, task))
        shares = [f"{100 * before[key]:.0f} → {100 * after[key]:.0f}" for key in ("holds", "on prompt")]
        yield [task, *shares, '"{}", {:.0%}'.format(*after["phrase"])]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--policy", default="google/flan-t5-small", help="an encoder-decoder model")
    parser.add_argument("--judge", default="google/flan-t5-base")
    parser.add_argument("--settings", type=json.loads, default={"max_steps": 56}, help="the config's, as JSON")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/judge_training"), help="it gets the samples too")
    args = parser.parse_args()
    print_table(table())
