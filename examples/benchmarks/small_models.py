"""Small models that the benchmarks train from scratch on public data, in a few minutes each. Each is trained once."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    LlamaConfig,
    PegasusConfig,
    PreTrainedTokenizerFast,
)

from trl_induced_reward import TeacherForcingConfig, TeacherForcingTrainer

QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, "bf16": False}
SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
LABELED_PAIRS = 4000


def read(data: Path, task: str, split: str) -> list[dict]:
    return [json.loads(line) for line in (data / task / f"{split}.jsonl").read_text(encoding="utf-8").splitlines()]


def trained(folder: Path, model, backend: Tokenizer, rows: list[dict], **settings) -> None:
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **SPECIAL)
    config = TeacherForcingConfig(str(folder), logging_steps=250, warmup_steps=100, **QUIET, **settings)
    trainer = TeacherForcingTrainer(model, config, rows, None, tokenizer)
    trainer.train()
    trainer.save_model()


def dialogue_rows(data: Path, split: str) -> list[dict]:
    """DailyDialog's short turns, in lower case and with spaces around punctuation."""

    def words(text: str) -> list[str]:
        return [word for word, _ in pre_tokenizers.Whitespace().pre_tokenize_str(text.lower())]

    pairs = [(words(row["prompt"]), words(row["completion"])) for row in read(data, "dailydialog", split)]
    short = [(prompt, reply) for prompt, reply in pairs if len(prompt) <= 16 and len(reply) <= 16]
    return [{"prompt": f"{' '.join(prompt)} >", "completion": f" {' '.join(reply)}"} for prompt, reply in short]


def dialogue_model(data: Path, work: Path) -> str:
    """A causal model with two layers of width 96 and 1,500 words."""
    if not ((folder := work / "dialogue") / "config.json").exists():
        rows, backend = dialogue_rows(data, "train"), Tokenizer(models.WordLevel(unk_token="<unk>"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        learner = trainers.WordLevelTrainer(vocab_size=1500, special_tokens=list(SPECIAL.values()))
        backend.train_from_iterator([row["prompt"] + row["completion"] for row in rows], learner)
        known = backend.get_vocab()
        rows = [row for row in rows if all(word in known for word in row["completion"].split())]
        torch.manual_seed(0)
        sizes = {"hidden_size": 96, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = LlamaConfig(vocab_size=1500, pad_token_id=0, eos_token_id=1, tie_word_embeddings=True, **sizes)
        settings = {"max_steps": 2000, "per_device_train_batch_size": 48, "learning_rate": 3e-3}
        trained(folder, AutoModelForCausalLM.from_config(config), backend, rows, label_smoothing_factor=0.0, **settings)
    return str(folder)


def translation_rows(data: Path, split: str, direction: str) -> list[dict]:
    """Multi30k in lower case. The direction is "de-en" or "en-de"."""
    source, target = ("prompt", "completion") if direction == "de-en" else ("completion", "prompt")
    return [{"prompt": row[source].lower(), "completion": row[target].lower()} for row in read(data, "multi30k", split)]


def translator(data: Path, work: Path, direction: str, student: bool = False) -> str:
    """An encoder-decoder with 2 + 2 layers and 2,500 tokens. The student has 1 + 1 narrower layers."""
    if not ((folder := work / f"{direction}{'-student' * student}") / "config.json").exists():
        rows, backend = translation_rows(data, "train", direction), Tokenizer(models.BPE(unk_token="<unk>"))
        backend.normalizer, backend.decoder = normalizers.NFC(), decoders.Metaspace()
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Punctuation()])
        learner = trainers.BpeTrainer(vocab_size=2500, special_tokens=list(SPECIAL.values()), show_progress=False)
        backend.train_from_iterator([text for row in rows[:LABELED_PAIRS] for text in row.values()], learner)
        backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
        width = 64 if student else 96
        sizes = {"layers": 1 if student else 2, "attention_heads": 4, "ffn_dim": 2 * width}
        config = PegasusConfig(
            vocab_size=2500,
            d_model=width,
            max_position_embeddings=160,
            scale_embedding=True,
            init_std=width**-0.5 * 0.7,
            dropout=0.1 if student else 0.2,
            pad_token_id=0,
            bos_token_id=None,
            eos_token_id=1,
            decoder_start_token_id=0,
            forced_eos_token_id=None,
            **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        )
        torch.manual_seed(0)
        settings = {"max_steps": 1000 if student else 3000, "per_device_train_batch_size": 40, "learning_rate": 3e-3}
        trained(folder, AutoModelForSeq2SeqLM.from_config(config), backend, rows[:LABELED_PAIRS], **settings)
    return str(folder)
