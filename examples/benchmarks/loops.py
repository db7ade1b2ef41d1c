"""How often the test for loops flags healthy text, and how many of a model's real loops it finds.

    python examples/benchmarks/loops.py data/*/validation.jsonl

Each file is JSON Lines with a `completion` that a person wrote. Code, JSON, HTML and Markdown tables come from the
installed packages. Every text is cut at several lengths, as a length limit would cut it. A whole text is never flagged
when it is known to have ended, so the column "Whole" treats whole texts as if that were unknown.
The last column is the milder test, about which the guard only warns.
"""

import argparse
import json
import random
import re
import sysconfig
from pathlib import Path
from statistics import fmean

from transformers import AutoModelForCausalLM, AutoTokenizer

from trl_induced_reward.evaluation.degeneration import is_loop, repeats_itself

MODEL = "distilbert/distilgpt2"  # its greedy outputs nearly always end in a loop
LIMITS = (16, 32, 64, 128, 512)  # in tokens
MOST_TEXTS, MOST_CHARACTERS = 500, 4000
GENERATED_PROMPTS, GENERATED_TOKENS = 48, 128


def some(items: list, count: int = MOST_TEXTS) -> list:
    return random.Random(0).sample(items, min(len(items), count))


def installed(pattern: str, count: int = MOST_TEXTS) -> list[str]:
    paths = some(sorted(Path(sysconfig.get_path("purelib")).rglob(pattern)), count)
    return [path.read_text(errors="replace") for path in paths if path.is_file()]


def structured_texts() -> dict[str, list[str]]:
    """Code is read from a random line on, since most files begin with a licence."""
    draw, files = random.Random(0), [text.splitlines(keepends=True) for text in installed("*.py") if text]
    pages = "\n\n".join(installed("*.md") + installed("METADATA"))
    return {
        "Python": ["".join(lines[draw.randrange(len(lines)) :]) for lines in files],
        "JSON": installed("*.json"),
        "HTML": installed("*.html"),
        "Markdown tables": some(re.findall(r"(?:^\|.*\n){3,}", pages, re.MULTILINE)),
        "Markdown lists": some(re.findall(r"(?:^(?:[-*]|\d+\.) .*\n){3,}", pages, re.MULTILINE)),
    }


def greedy_outputs(tokenizer, prompts: list[str]) -> list[str]:
    """The continuations that do not end. Line breaks are forbidden, or most loops would be empty lines."""
    inputs = tokenizer([" ".join(text.split()[:6]) for text in prompts], return_tensors="pt", padding=True)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    breaks = tokenizer.convert_tokens_to_ids(["Ċ", "ĊĊ"])
    outputs = model.generate(**inputs, max_new_tokens=GENERATED_TOKENS, suppress_tokens=breaks)[:, -GENERATED_TOKENS:]
    return [tokenizer.decode(ids) for ids in outputs.tolist() if tokenizer.eos_token_id not in ids]


def print_row(name: str, texts: list[str], tokenizer) -> None:
    tokenized, cells = tokenizer([text[:MOST_CHARACTERS] for text in texts]).input_ids, []
    for limit in LIMITS:
        cut = [tokenizer.decode(ids[:limit]) for ids in tokenized if len(ids) >= limit]
        cells.append(f"{sum(is_loop(text, truncated=True) for text in cut)} of {len(cut)}" if cut else "")
    whole = fmean(is_loop(text, truncated=True) for text in texts)
    repeating = fmean(repeats_itself(text[:MOST_CHARACTERS]) for text in texts)
    print(f"| {name} | {' | '.join(cells)} | {whole:.1%} | {repeating:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    files = {path: some([json.loads(line) for line in path.open()]) for path in parser.parse_args().files}
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left", pad_token="<|endoftext|>")

    print(f"| Text | {' | '.join(f'Cut at {limit} tokens' for limit in LIMITS)} | Whole | Repeats itself |")
    print("| --- " * (len(LIMITS) + 3) + "|")
    for path, rows in files.items():
        print_row(path.parent.name, [row["completion"] for row in rows], tokenizer)
    for name, texts in structured_texts().items():
        if texts:
            print_row(name, texts, tokenizer)
    prompts = some([row["prompt"] for rows in files.values() for row in rows], GENERATED_PROMPTS)
    print_row("Greedy outputs that do not end", greedy_outputs(tokenizer, prompts), tokenizer)


if __name__ == "__main__":
    main()
