"""The training sides of the speed benchmark: batch 16, 2 samples a prompt, the starting model as the reward."""

import copy
import tempfile
from collections import Counter
from unittest.mock import patch

import torch
from datasets import Dataset
from measuring import CUDA, DEVICE, now, peak_mb, precision, timed
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PrinterCallback,
    TrainerCallback,
)
from trl import RLOOConfig, RLOOTrainer

import trl_induced_reward as tir
from trl_induced_reward.controllers.probe import probe

BATCH, SAMPLES, NEW_TOKENS = 16, 2, 64
TEMPLATE = "paraphrase: {prompt}"
LEARNING_RATE = 1e-6  # so small that every side samples from much the same policy throughout


def shared_settings(steps: int) -> dict:
    return {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": steps,
        "per_device_train_batch_size": BATCH,
        "max_completion_length": NEW_TOKENS,
        "learning_rate": LEARNING_RATE,
        "bf16": CUDA,
        "gradient_checkpointing": False,
        "logging_steps": steps,
        "save_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }


def prompts(args, kind: str) -> Dataset:
    rows = tir.load_text_dataset(args.questions if kind == "chat" else args.pairs)["train"]["prompt"][:2000]
    rows = [[{"role": "user", "content": text}] if kind == "chat" else text for text in rows]
    count = args.steps * BATCH // SAMPLES  # exactly one epoch, so that every side sees the same prompts
    return Dataset.from_dict({"prompt": (rows * count)[:count]})


class Stopwatch(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.started = now()

    def on_train_end(self, *_, **__):
        self.seconds = now() - self.started


def run(trainer) -> dict:
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(watch := Stopwatch())
    trainer.train()
    length = trainer.state.log_history[0].get("completions/mean_length", 0)
    return {"seconds": watch.seconds, "tokens": length * BATCH * trainer.state.global_step, "peak_mb": peak_mb()}


def needed_flops(model, tokenizer, data: Dataset, steps: int, completion_tokens: float) -> float:
    """Matrix products of sampling, scoring and the update (five passes), with no padding and each prompt once."""
    texts = list(data["prompt"])
    if model.config.is_encoder_decoder:
        ids = tokenizer([TEMPLATE.format(prompt=text) for text in texts]).input_ids
    else:
        ids = tokenizer.apply_chat_template(texts, add_generation_prompt=True)["input_ids"]
    prompt_tokens = steps * BATCH / SAMPLES * sum(map(len, ids)) / len(ids)
    reader, writer = (
        (model.get_encoder(), model.get_decoder()) if model.config.is_encoder_decoder else [model.base_model] * 2
    )
    reading, writing = (part.num_parameters(exclude_embeddings=True) for part in (reader, writer))
    return (
        5 * 2 * (prompt_tokens * reading + completion_tokens * (writing + model.get_output_embeddings().weight.numel()))
    )


def ours(args, kind: str) -> dict:
    defaults = tir.SyncedReinforceConfig
    config = tir.SyncedReinforceConfig(
        **shared_settings(args.steps),
        num_generations=SAMPLES,
        sync_steps=args.steps,
        template=None if kind == "chat" else TEMPLATE,
        probe_steps=args.steps,
        probe_size=round(defaults.probe_size * args.steps / defaults.probe_steps),  # the default's cost for each step
    )
    data = prompts(args, kind)
    trainer = tir.SyncedReinforceTrainer(args.chat_model if kind == "chat" else args.seq2seq_model, None, config, data)
    seconds = trainer._source.seconds

    def timed_probe(*arguments):
        with timed(seconds if trainer.state.global_step else Counter(), "sampling"):
            return probe(*arguments)

    with patch("trl_induced_reward.trainers.core.guarded.probe", timed_probe):
        result = run(trainer)
    return {
        **result,
        **seconds,
        "flops": needed_flops(trainer.model, trainer.processing_class, data, args.steps, result["tokens"]),
    }


def rloo(args, ahead: bool) -> dict:
    """TRL's trainer with our reward, and without a KL term, which would cost it another model."""
    seconds, reward = Counter(), tir.InducedRewardModel.from_pretrained(args.chat_model)

    class Timed(RLOOTrainer):
        def _generate(self, *arguments, **keywords):
            with timed(seconds, "sampling"):
                return super()._generate(*arguments, **keywords)

        def _calculate_rewards(self, *arguments, **keywords):
            with timed(seconds, "scoring"), precision():
                return super()._calculate_rewards(*arguments, **keywords)

    config = RLOOConfig(
        **shared_settings(args.steps),
        num_generations=SAMPLES,
        beta=0.0,
        steps_per_generation=args.steps if ahead else 1,
        model_init_kwargs={"dtype": "float32"},
        dataloader_pin_memory=CUDA,
    )
    data = prompts(args, "chat")
    trainer = Timed(args.chat_model, reward, config, data)
    result = run(trainer)
    return {
        **result,
        **seconds,
        "flops": needed_flops(trainer.model, trainer.processing_class, data, args.steps, result["tokens"]),
    }


def plain_loop(args) -> dict:
    """Algorithm 1 as one would first write it: `generate`, three forward passes and a backward pass."""
    tokenizer, data = AutoTokenizer.from_pretrained(args.seq2seq_model), prompts(args, "seq2seq").shuffle(0)
    policy = AutoModelForSeq2SeqLM.from_pretrained(args.seq2seq_model, dtype=torch.float32).to(DEVICE).eval()
    behavior, judge = copy.deepcopy(policy), copy.deepcopy(policy)
    optimizer, seconds, tokens = torch.optim.AdamW(policy.parameters(), LEARNING_RATE, fused=True), Counter(), 0
    torch.manual_seed(0)
    started = now()
    for step in range(args.steps):
        texts = [TEMPLATE.format(prompt=data[(step * BATCH + i) // SAMPLES]["prompt"]) for i in range(BATCH)]
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
        with precision():
            with timed(seconds, "sampling"), torch.no_grad():
                ids = behavior.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, use_cache=True)
                rows, taken = {**inputs, "decoder_input_ids": ids[:, :-1], "use_cache": False}, ids[:, 1:, None]
                old = behavior(**rows).logits.float().log_softmax(-1).gather(-1, taken)[..., 0]
            stops = ids[:, 1:] == tokenizer.eos_token_id
            mask = stops.cumsum(1) - stops.long() == 0
            with timed(seconds, "scoring"), torch.no_grad():
                logits = judge(**rows).logits.float()
                returns = ((logits.gather(-1, taken)[..., 0] - logits.amax(-1)) * mask).flip(1).cumsum(1).flip(1)
            new = policy(**rows).logits.float().log_softmax(-1).gather(-1, taken)[..., 0]
        (-((new.detach() - old).exp() * returns * new)[mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        tokens += mask.sum().item()
    result = {"seconds": now() - started, "tokens": tokens, "peak_mb": peak_mb(), **seconds}
    return {**result, "flops": needed_flops(policy, tokenizer, data, args.steps, tokens)}


def offline(args, gold: bool) -> dict:
    """GOLD's steps after its first sync. Scoring the references, which is done once for all epochs, is timed apart."""
    kind, own = (tir.OfflineGOLDTrainer, {"sync_steps": 1}) if gold else (tir.TeacherForcingTrainer, {})
    pairs = tir.load_text_dataset(args.pairs)["train"].to_list()[: args.steps * BATCH]
    trainer = kind(
        args.seq2seq_model, kind.config_class(**shared_settings(args.steps), template=TEMPLATE, **own), pairs
    )
    started = now()
    result = run(trainer)
    lengths = [len(example.weights) for example in trainer._references(pairs)]
    note = f"{now() - started - result['seconds']:.1f} s before the first step"
    return {**result, "tokens": args.steps * BATCH * sum(lengths) / len(lengths), "note": note}


def small_model(tokenizer, vocab_size: int, width: int):
    """Random weights, for measurements in which only the shapes matter."""
    shape = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", vocab_size=vocab_size, eos_token_id=tokenizer.eos_token_id, **shape)
    return AutoModelForCausalLM.from_config(config).eval()


def long_period(args, sync_steps: int) -> dict:
    tokenizer = AutoTokenizer.from_pretrained(args.seq2seq_model)
    settings = {**shared_settings(sync_steps), "max_completion_length": 4}
    config = tir.SyncedReinforceConfig(**settings, sync_steps=sync_steps)
    model, data = small_model(tokenizer, len(tokenizer), 64), prompts(args, "seq2seq")
    return run(tir.SyncedReinforceTrainer(model, None, config, data, processing_class=tokenizer))
