"""Clocks, peak memory and models for the benchmarks of speed and memory. Random models need no network."""

import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, Qwen3Config

CUDA = torch.cuda.is_available()
QUESTIONS = Path(__file__).parents[1] / "data" / "questions.txt"
FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim vocab_size"
RANDOM_QWEN3 = {
    "narrow": (32, 64, 8, 4, 2, 8, 128),  # it stops once in 128 tokens, so lengths have a long tail
    "narrow, 28 layers": (32, 64, 28, 4, 2, 8, 128),
    "small": (256, 768, 4, 4, 2, 64, 8192),
    "1.7B, 2 layers": (2048, 6144, 2, 16, 8, 128, 151936),
    "1.7B, 2 layers, 32K words": (2048, 6144, 2, 16, 8, 128, 32000),
    "1.7B": (2048, 6144, 28, 16, 8, 128, 151936),
    "8B": (4096, 12288, 36, 32, 8, 128, 151936),
}


def seconds() -> float:
    """Wall time on a GPU. On a CPU, processor time, which other programs disturb less."""
    if CUDA:
        torch.cuda.synchronize()
    return time.perf_counter() if CUDA else time.process_time()


def peak_bytes() -> int:
    if CUDA:
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def in_new_process(function, *arguments):
    """On one thread, and with a peak of memory that is the function's own."""
    context = multiprocessing.get_context("spawn" if CUDA else "fork")
    with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,)) as pool:
        return pool.submit(function, *arguments).result()


def load(name: str, teacher: bool = False):
    """On a GPU a teacher is in bfloat16, for every side alike."""
    dtype, device = torch.bfloat16 if teacher and CUDA else torch.float32, "cuda" if CUDA else "cpu"
    if name not in RANDOM_QWEN3:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)
    shape = dict(zip(FIELDS.split(), RANDOM_QWEN3[name], strict=True))
    config = Qwen3Config(**shape, tie_word_embeddings=name != "8B", pad_token_id=0, eos_token_id=1)
    torch.manual_seed(int(teacher))
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


def tokenizer_of(name: str):
    if name not in RANDOM_QWEN3:
        return AutoTokenizer.from_pretrained(name)
    words = ["<pad>", "</s>", *(f"w{i}" for i in range(2, RANDOM_QWEN3[name][-1]))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def random_text(words: int, seed: int) -> str:
    return " ".join(f"w{i}" for i in random.Random(seed).choices(range(2, 128), k=words))


def prompts(name: str, count: int) -> Dataset:
    if name in RANDOM_QWEN3:
        return Dataset.from_dict({"prompt": [random_text(8 + i % 33, i) for i in range(count)]})
    questions = (QUESTIONS.read_text().splitlines() * count)[:count]
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in questions]})


def settings(steps: int, batch: int, new_tokens: int) -> dict:
    """The rate is so small that every side samples from much the same policy throughout."""
    size = {"max_steps": steps, "per_device_train_batch_size": batch, "max_completion_length": new_tokens}
    quiet = {"logging_steps": steps, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
    return size | quiet | {"output_dir": tempfile.mkdtemp(), "learning_rate": 1e-7, "bf16": CUDA}
