"""Tiny models, tokenizers and data, and the plain computations that tests compare with."""

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from trl_induced_reward import Sample, SyncedReinforceConfig, SyncedReinforceTrainer
from trl_induced_reward.compute.language_model import LanguageModel
from trl_induced_reward.models.sharding import loading_whole
from trl_induced_reward.text.encoding import Encoder

PAD, STOP, UNKNOWN = 0, 1, 2
WORDS = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "user", "assistant", "system", "<end>"]
CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} </s> {% endfor %}{{ 'assistant ' if add_generation_prompt }}"
)
PAIRS = [
    {"prompt": "a b c", "completion": "d e"},
    {"prompt": "b", "completion": "c d e f g"},
    {"prompt": "c d e f g h", "completion": "a"},
    {"prompt": "d a", "completion": "h h b"},
    {"prompt": "e e f", "completion": "i a c b"},
    {"prompt": "a b d f", "completion": "g"},
    {"prompt": "g", "completion": "b c"},
    {"prompt": "h i a", "completion": "f e d"},
]
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS]

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}
_PLAIN_DECODER = {k: v for k, v in _DECODER.items() if k not in ("num_key_value_heads", "head_dim")}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_decoder_layers": 2, "num_heads": 4}
_BART = {"d_model": 32, "max_position_embeddings": 128, "init_std": 0.2} | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 2, "attention_heads": 4, "ffn_dim": 48}.items()
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128, "initializer_range": 0.2},
    "llama": _DECODER,
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "gemma2": {**_DECODER, "final_logit_softcapping": 2.0, "sliding_window": 6},
    "mistral": {**_DECODER, "sliding_window": 6},
    "phi": _PLAIN_DECODER,
    "gpt_neox": _PLAIN_DECODER,
    "opt": {**_PLAIN_DECODER, "ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2},
    "granite": {**_DECODER, "logits_scaling": 3.0},
    "cohere": {**_DECODER, "logit_scale": 0.5},
    "mixtral": {**_DECODER, "num_local_experts": 4, "num_experts_per_tok": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.2},
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"]},
    "t5": {**_T5, "decoder_start_token_id": PAD},
    "mt5": {**_T5, "decoder_start_token_id": PAD, "initializer_factor": 0.5},
    "bart": {**_BART, "decoder_start_token_id": STOP},
    "marian": {**_BART, "decoder_start_token_id": PAD},
    "pegasus": {**_BART, "decoder_start_token_id": PAD},
    "mbart": {**_BART, "decoder_start_token_id": STOP},
    "m2m_100": {**_BART, "decoder_start_token_id": STOP},
}


def tiny_model(kind="llama", seed=0, vocab_size=16, **overrides):
    torch.manual_seed(seed)
    special = {"vocab_size": vocab_size, "pad_token_id": PAD, "eos_token_id": STOP, "bos_token_id": STOP}
    config = AutoConfig.for_model(kind, **{**special, **ARCHITECTURES[kind], **overrides})
    auto_class = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    with loading_whole():
        model = auto_class.from_config(config, **({"attn_implementation": "eager"} if kind == "gemma2" else {}))
    if kind == "m2m_100":  # its positions skip a sampled pad token only without a cache, so none must be sampled
        model.model.decoder.layer_norm.bias.data += 1
        model.lm_head.weight.data[PAD] = -1
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    return model.eval()


def word_tokenizer(words=WORDS, pad="<pad>", chat=False, closes=False):
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if closes:
        backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", STOP)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>", pad_token=pad)
    tokenizer.chat_template = CHAT if chat else None
    return tokenizer


def piece_tokenizer(pieces):
    """It splits a text into as few of these as it can."""
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in ["<pad>", "</s>", *pieces]], PAD))
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")


def byte_tokenizer():
    """As GPT-2's: characters outside ASCII are split over several tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=290, special_tokens=["<pad>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(["the cat sat on the mat", "a dog and the cat"] * 4, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>")


def normalising_tokenizer():
    """As SentencePiece's: it rewrites the text, marks spaces, and does not know every character."""
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=40, special_tokens=["<pad>", "</s>", "<unk>"], show_progress=False)
    backend.train_from_iterator(["the cat sat on the mat", "a fine dog in a café"] * 4, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token="<pad>", unk_token="<unk>")


def saved(model, folder, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or word_tokenizer()).save_pretrained(folder)
    return str(folder)


def saved_classifier(folder, tokenizer):
    config = tiny_model(vocab_size=len(tokenizer), id2label={0: "NEGATIVE", 1: "POSITIVE"}).config
    return saved(AutoModelForSequenceClassification.from_config(config), folder, tokenizer)


def wrap(model, tokenizer=None):
    return LanguageModel(model, Encoder(model, tokenizer or word_tokenizer()))


def ids_of(text):
    return tuple(3 + WORDS.index(word) for word in text.split())


def plain_logits(model, prompt, completion):
    """One row through the model's own forward pass."""
    prompt, completion = list(prompt), list(completion)
    if model.config.is_encoder_decoder:
        decoder = [model.config.decoder_start_token_id, *completion[:-1]]
        inputs = {"input_ids": [prompt], "decoder_input_ids": [decoder]}
    else:
        inputs = {"input_ids": [prompt + completion[:-1]]}
    inputs = {name: torch.tensor(ids, device=model.device) for name, ids in inputs.items()}
    return model(**inputs, use_cache=False).logits[0, -len(completion) :].float()


def plain_log_probs(model, prompt, completion):
    return plain_logits(model, prompt, completion).log_softmax(-1)[range(len(completion)), list(completion)]


def settings(folder, **overrides):
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "bf16": False}
    small = {"per_device_train_batch_size": 4, "max_steps": 2, "logging_steps": 1, "max_completion_length": 6}
    return {"output_dir": str(folder), **quiet, **small, "learning_rate": 1e-2, **overrides}


# With these, one step subtracts exactly the gradient from the weights.
ONE_SGD_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, "max_steps": 1}


def synced(folder, model=None, reward=None, data=PROMPTS, thesis=False, extra=None, **overrides):
    make = SyncedReinforceConfig.thesis if thesis else SyncedReinforceConfig
    config = make(**settings(folder, **{"probe_size": 4, "teacher_rows": False, **overrides}))
    arguments = {"processing_class": word_tokenizer(), **(extra or {})}
    return SyncedReinforceTrainer(model or tiny_model(), reward, config, data, **arguments)


def fix_samples(trainer, behavior, completions):
    """Make the trainer 'draw' these completions, in turn, with the probabilities that `behavior` gives them."""

    @torch.no_grad()
    def sampler(prompts, decoding, seeds):
        drawn = [completions[i % len(completions)] for i in range(len(prompts))]
        return [Sample(c, plain_log_probs(behavior, p, c)) for p, c in zip(prompts, drawn, strict=True)]

    trainer.sampler.sample = sampler


def flat(model):
    return torch.cat([parameter.detach().flatten().cpu() for parameter in model.parameters()])


def flat_gradient(objective, model):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    grads = iter(torch.autograd.grad(objective, trained, allow_unused=True, materialize_grads=True))
    return torch.cat([(next(grads) if p.requires_grad else torch.zeros_like(p)).flatten() for p in model.parameters()])


def step_taken(trainer):
    before = flat(trainer.model)
    trainer.train()
    return flat(trainer.model) - before


def logs(trainer):
    return [entry for entry in trainer.state.log_history if "loss" in entry]


def assert_close(actual, expected, tolerance=1e-4):
    actual, expected = (torch.as_tensor(x).detach().float().cpu() for x in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
