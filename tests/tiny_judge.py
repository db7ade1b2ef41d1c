"""A tiny random model that answers yes or no, and the plain computation of its answer."""

from functools import cache

import torch
from tiny import plain_logits, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from trl_induced_reward.models.loading import load_tokenizer

TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
_WORDS = 'Prompt: Reply: Text: "Is the reply polite? Does it ramble? Answer yes or no. the cat sat on the mat'


@cache
def _backend():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, alphabet = ["<pad>", "</s>", "<user>", "<assistant>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([_WORDS], trainer)
    backend.add_tokens(["<think>", "</think>"])
    return backend.to_str()


def judge_tokenizer(chat=False, closes=False):
    backend = Tokenizer.from_str(_backend())
    if closes:
        backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")
    tokenizer.chat_template = TEMPLATE if chat else None
    return tokenizer


@torch.no_grad()
def tiny_judge(kind="llama", chat=False, says=(" yes", " no"), **overrides):
    """A model and its tokenizer. Every state has a common part, which the rows of the words it `says` pick up."""
    tokenizer = judge_tokenizer(chat, closes=kind == "t5")
    room = {} if kind in ("t5", "mamba") else {"max_position_embeddings": 2048}
    model = tiny_model(kind, vocab_size=len(tokenizer), **room | overrides)
    embeddings, head = model.get_input_embeddings().weight, model.get_output_embeddings()
    embeddings[:, 0] = 10 * embeddings.std()
    states = []
    with head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0])):
        plain_logits(model, tokenizer(_WORDS).input_ids, [0] if kind == "t5" else range(4, 200))
    common = states[0].mean(0)
    for word in says:
        [token] = tokenizer(word, add_special_tokens=False).input_ids
        head.weight[token] += 100 * common / common.square().sum()
    return model, tokenizer


def saved_judge(folder, **options):
    for part in tiny_judge(**options):
        part.save_pretrained(folder)
    return str(folder), load_tokenizer(folder)


@torch.no_grad()
def plain_yes(model, tokenizer, text):
    """The probability of yes against no after `text`, which is all that the model reads."""
    logits = plain_logits(model, tokenizer(text).input_ids, [0])[0]
    [yes], [no] = (tokenizer(word, add_special_tokens=False).input_ids for word in (" yes", " no"))
    return torch.sigmoid(logits[yes] - logits[no]).item()
