"""The speed benchmark's students, teachers and prompts. Those with random weights need no network."""

import random
from pathlib import Path

import torch
from datasets import Dataset
from measuring import CUDA, DEVICE
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast

QUESTIONS = Path(__file__).parents[1] / "data" / "questions.txt"
# Width, inner width, layers, heads, key-value heads and vocabulary.
SHAPES = {
    "random-5M": (256, 768, 4, 4, 2, 8192),
    "random-14M": (384, 1152, 7, 6, 2, 8192),
    "random-1.7B": (2048, 6144, 28, 16, 8, 151936),
    "random-8B": (4096, 12288, 36, 32, 8, 151936),
}
WORDS_IN_A_PROMPT = (8, 40)


def load(name: str, teacher: bool = False):
    """On a GPU a teacher is in bfloat16, for every side alike."""
    dtype = torch.bfloat16 if teacher and CUDA else torch.float32
    if name not in SHAPES:
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE).eval()
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    shape = dict(zip((*names, "vocab_size"), SHAPES[name], strict=True))
    config = LlamaConfig(
        **shape, tie_word_embeddings=name != "random-8B", pad_token_id=0, eos_token_id=1, bos_token_id=None
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def tokenizer_of(name: str):
    if name not in SHAPES:
        return AutoTokenizer.from_pretrained(name)
    words = ["<pad>", "</s>", *(f"w{i}" for i in range(2, SHAPES[name][-1]))]
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")


def prompts(name: str, count: int) -> Dataset:
    draw = random.Random(0)
    if name in SHAPES:
        texts = [
            " ".join(f"w{draw.randrange(2, 8192)}" for _ in range(draw.randint(*WORDS_IN_A_PROMPT)))
            for _ in range(count)
        ]
        return Dataset.from_dict({"prompt": texts})
    questions, system = QUESTIONS.read_text().splitlines(), {"role": "system", "content": "Answer."}
    return Dataset.from_dict(
        {"prompt": [[system, {"role": "user", "content": text}] for text in (questions * count)[:count]]}
    )


def small_model(tokenizer, vocab_size: int, width: int):
    """For measurements in which only the shapes matter."""
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=vocab_size, eos_token_id=tokenizer.eos_token_id, **shape)
    return AutoModelForCausalLM.from_config(config).eval()
