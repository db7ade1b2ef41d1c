"""Runs that the tests launch in real processes: `distributed_jobs.py JOB FOLDER`. Results go to FOLDER."""

import copy
import os
import signal
import sys
from contextlib import ExitStack
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType, FullyShardedDataParallelPlugin, gather_object, patch_environment
from datasets import Dataset
from peft import LoraConfig
from stand_in import StandIn
from tiny import (
    ARCHITECTURES,
    PAIRS,
    PROMPTS,
    STOP,
    WORDS,
    ids_of,
    plain_log_probs,
    saved,
    settings,
    synced,
    tiny_model,
    word_tokenizer,
)
from tiny_judge import tiny_judge
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from trl_induced_reward import (
    DenseGRPOTrainer,
    InducedRewardConfig,
    InducedRewardModel,
    InducedRewardTrainer,
    JudgeReward,
    OfflineGOLDConfig,
    OfflineGOLDTrainer,
    PatternReward,
    RoutedReward,
    ServedRewardModel,
    SyncedReinforceConfig,
    SyncedReinforceTrainer,
    load_reward,
)
from trl_induced_reward.models.sharding import whole
from trl_induced_reward.rollouts import teacher as teacher_rows
from trl_induced_reward.rollouts.local import LaggedCopy
from trl_induced_reward.rollouts.teacher import CAUGHT_UP_GAP, MAX_GAP
from trl_induced_reward.trainers.checkpoints import last_whole_checkpoint

WORLD = int(os.environ.get("WORLD_SIZE", 1))
RANK = int(os.environ.get("RANK", 0))
# With so large an epsilon, Adam does not blow up the rounding that differs between one process and two.
ENGINE = {}  # settings that choose DeepSpeed
COMMON = {"max_steps": 6, "sync_steps": 3, "adam_epsilon": 1.0, "save_strategy": "steps", "save_steps": 4}
EVALUATED = [{**row, "domain": "x"} for row in PAIRS[:3]]
CASES = ["llama", "t5", "bart", "lora", "gold", "one_rank_masked", "routed", "collapse", "judge"]


def weights(model):
    return torch.cat([whole(weight).flatten() for weight in model.parameters()])


def length(completion_ids, log_metric, **_):
    if RANK == 1:
        log_metric("only_here", 1.0)
    return [float(len(ids)) for ids in completion_ids]


class HandOver(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        teacher_rows.MAX_GAP = 0.0

    def on_step_end(self, args, state, control, **_):
        teacher_rows.MAX_GAP = MAX_GAP
        teacher_rows.CAUGHT_UP_GAP = 1e9 if state.global_step < state.max_steps else CAUGHT_UP_GAP


class Silencing(TrainerCallback):
    """From step 5 on the model says nothing, whichever part of its head a process holds."""

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 5:
            bias = model.lm_head.bias.data
            bias = bias.to_local() if hasattr(bias, "to_local") else getattr(model.lm_head.bias, "ds_tensor", bias)
            bias[bias < -5] = 100.0


def build(case, folder):
    """The same four completions a step, however many processes share them."""
    options = {**COMMON, **ENGINE, "per_device_train_batch_size": 2 // WORLD, "gradient_accumulation_steps": 2}
    if case == "gold":
        config = OfflineGOLDConfig(**settings(folder, **options, disable_dropout=True))
        return OfflineGOLDTrainer(tiny_model(), config, PAIRS, processing_class=word_tokenizer())
    if case == "routed":  # the processes take different routes and numbers of passes, after the teachers have written
        routes = {
            "x": InducedRewardModel(tiny_model(seed=1), word_tokenizer()),
            "y": [InducedRewardModel(tiny_model(seed=2), word_tokenizer()), length],
        }
        rows = [{**row, "domain": "xy"[i % 2]} for i, row in enumerate(PROMPTS)]
        options |= {"per_device_train_batch_size": 4 // WORLD, "gradient_accumulation_steps": 1, "max_batch_tokens": 18}
        trainer = synced(folder, None, RoutedReward(routes, "domain"), rows, **options, teacher_rows=True)
        trainer.add_callback(HandOver())
        return trainer
    if case == "judge":  # a prompt's samples are split over the processes, and some words end a sentence
        model, tokenizer = tiny_judge()
        judge = JudgeReward(model, {"Is the reply polite?": 2, "Does it ramble?": -1}, tokenizer=tokenizer)
        policy = word_tokenizer([word if len(word) == 1 else f"{word}." for word in WORDS])
        config = SyncedReinforceConfig(**settings(folder, **options, num_generations=4, max_completion_length=6))
        return SyncedReinforceTrainer(tiny_model(), judge, config, PROMPTS, processing_class=policy)
    if case == "collapse":
        model = tiny_model("phi")
        model.lm_head.bias.data[:3] = -9
        options |= {"per_device_train_batch_size": 8 // WORLD, "max_steps": 9, "extra": {"callbacks": [Silencing()]}}
        return synced(folder, model, [length, PatternReward("a")], **options)
    extra = {
        "eval_dataset": PAIRS[:3],
        "labeled_dataset": PAIRS,
        "peft_config": LoraConfig() if case == "lora" else None,
    }
    options |= {"num_generations": 4, "mask_truncated_completions": True, "target_length": 3, "probe_steps": 2}
    trainer = synced(
        folder, tiny_model(case if case in ("t5", "bart") else "llama"), [None, length], extra=extra, **options
    )
    if case == "one_rank_masked":
        sampler, places = trainer.sampler.sample, trainer.args.own_places

        def second_half_truncated(*arguments):
            ends = [(STOP,) if places[i % len(places)] < 2 else (4,) for i in range(len(arguments[0]))]
            return [s._replace(ids=s.ids[:-1] + end) for s, end in zip(sampler(*arguments), ends, strict=True)]

        trainer.sampler.sample = second_half_truncated
    return trainer


def multimodal(folder):
    """Its vision tower gets no gradient, which plain DDP refuses at the second step."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    text = ARCHITECTURES["llama"] | {"vocab_size": 16, "eos_token_id": STOP}
    config = Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 4, "patch_size": 2},
        mm_tokens_per_image=4,
        eos_token_id=STOP,
    )
    torch.manual_seed(0)
    options = {"per_device_train_batch_size": 4 // WORLD, "adam_epsilon": 1.0, "learning_rate": 0.1}
    verifier = lambda completions, **_: [float("a" in text) for text in completions]  # noqa: E731
    rewards = [InducedRewardModel(tiny_model(), word_tokenizer(WORDS[::-1])), verifier]
    trainer = synced(folder, Gemma3ForConditionalGeneration(config), rewards, **options)
    trainer.train()
    torch.save(weights(trainer.model), folder / f"multimodal-{RANK}.pt")


def use_fsdp2_on_the_cpu():
    """With TRL's options. Accelerate picks FSDP only for accelerators, though it runs over gloo."""
    options = {"auto_wrap_policy": "transformer_based_wrap", "state_dict_type": "FULL_STATE_DICT"}
    original = AcceleratorState.__init__

    def forced(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        if self.distributed_type != DistributedType.FSDP:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2, cpu_ram_efficient_loading=True, **options)

    AcceleratorState.__init__ = forced


def train_and_resume(folder, wrapper):
    for case in CASES:
        AcceleratorState._reset_state()  # it remembers the last model's layers
        trainer, resumed = build(case, folder / case), build(case, folder / f"{case}-resumed")
        trainer.train()
        assert trainer.accelerator.num_processes == 2 and isinstance(trainer.model_wrapped, wrapper)
        if case == "lora" and (wrapper is FSDPModule or "zero3" in sys.argv):
            assert_holds_no_whole_base(build(case, folder / "watched"))
        resumed.train(folder / case / "checkpoint-4")
        assert torch.equal(weights(resumed.model), weights(trainer.model))
        result = {"weights": weights(trainer.model), "log": trainer.state.log_history[0]}
        result["metrics"] = trainer.evaluate(EVALUATED)
        result["failure"] = trainer.failure
        trainer.save_model()
        torch.save(result, folder / f"{case}-{RANK}.pt")


def assert_holds_no_whole_base(trainer):
    held = []

    class Count(TrainerCallback):
        def on_optimizer_step(self, *_, **__):
            copies = (trainer.sampler.model.module, trainer._initial.module, trainer._policy._whole.model.module)
            held.extend(w.numel() for model in copies for name, w in model.named_parameters() if "lora_" not in name)

    trainer.add_callback(Count())
    trainer.train()
    assert held and not any(held)


def on_servers(folder):
    """An adapter that one server samples and another rewards. The first process holds both."""
    AcceleratorState._reset_state()
    with ExitStack() as stack:
        models = [] if RANK else [saved(tiny_model(seed=seed), folder / f"served-{seed}") for seed in (0, 1)]
        urls = [stack.enter_context(StandIn(name, adapters=True)).url for name in models]
        sampler, teacher = gather_object(urls) if WORLD > 1 else urls
        options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": sampler, **COMMON, **ENGINE}
        options |= {"per_device_train_batch_size": 4 // WORLD, "extra": {"peft_config": LoraConfig()}}
        trainer = synced(folder / "served", reward=ServedRewardModel(teacher), **options, learning_rate=1.0)
        trainer.train()
        torch.save(weights(trainer.model), folder / f"served-{RANK}.pt")
        gather_object([None])


def rewards_are_whole(folder):
    """By name or as an object, however the run has `from_pretrained` load its policy."""
    name, expected = (
        str(folder / "saved"),
        plain_log_probs(tiny_model(), ids_of("a"), (*ids_of("b c"), STOP)).sum().item(),
    )
    torch.distributed.barrier()
    with patch_environment(accelerate_use_fsdp=not ENGINE, fsdp_cpu_ram_efficient_loading=not ENGINE):
        loaded = AutoModelForCausalLM.from_pretrained(name)
        if RANK and not ENGINE:  # as some versions of transformers leave it
            for weight in loaded.parameters():
                weight.data.zero_()
        for given in (name, loaded):
            [score] = InducedRewardModel(given, value="logsumexp", reduction="sum")(["a"], ["b c"])
            assert abs(score - expected) < 1e-4, (given, score, expected)


def fit(folder):
    """Every process ends with the same reward, which is also the one that is saved, and refits it alike."""
    AcceleratorState._reset_state()
    options = {"per_device_train_batch_size": 4 // WORLD, "num_samples": 9, "adam_epsilon": 1.0, **ENGINE}
    config = InducedRewardConfig(**settings(folder / "fit", **options))
    trainer = InducedRewardTrainer(tiny_model(), config, PAIRS, PAIRS[:3], word_tokenizer())
    trainer.train()
    trainer.save_model()
    scores = [reward(["a"], ["b c"])[0] for reward in (trainer.reward, load_reward(folder / "fit"))]
    scores.append(trainer.evaluate()["eval_margin"])
    AcceleratorState._reset_state()
    options = {"per_device_train_batch_size": 32 // WORLD, "max_steps": 1, **ENGINE}
    policy = synced(folder / "refit", str(folder / "fit"), trainer.reward, **options)
    policy.train()
    refitted = [x.sum().item() for name, x in policy.rewards.state_dict().items() if ".recent." in name]
    assert refitted
    torch.save(scores + refitted, folder / f"fit-{RANK}.pt")


def grpo(folder):
    """With four samples of one prompt over two processes, advantages sum to 0 only if both were gathered."""
    for kind in (GRPOTrainer, DenseGRPOTrainer):
        config = GRPOConfig(**settings(folder, num_generations=4, per_device_train_batch_size=2, **ENGINE))
        if ENGINE:
            rewards_are_whole(folder)
        rewards = [InducedRewardModel(tiny_model("t5"), word_tokenizer()), PatternReward("b")]
        trainer = kind(
            copy.deepcopy(tiny_model()), rewards, config, Dataset.from_list(PROMPTS), processing_class=word_tokenizer()
        )
        trainer.train()
        advantages = trainer._generate_and_score_completions(PROMPTS[:1] * 2)["advantages"]
        second = trainer.accelerator.gather(advantages if advantages.ndim == 1 else advantages[:, 1].contiguous())
        assert len(second) == 4 and second.abs().max() > 0.1 and second.sum().abs() < 1e-3


def survive(folder):
    """Trains, from the last whole checkpoint, and is killed at the call that KILL_AT names, such as `sync:2`."""
    places = {
        "sync": (LaggedCopy, "sync"),
        "save": (SyncedReinforceTrainer, "_save_optimizer_and_scheduler"),
        "rng": (SyncedReinforceTrainer, "_save_rng_state"),
        "step": (SyncedReinforceTrainer, "loss"),
    }
    if "KILL_AT" in os.environ:
        place, count = os.environ["KILL_AT"].split(":")
        calls, original = iter(range(1, 1000)), getattr(*places[place])

        def deadly(*arguments):
            if next(calls) == int(count) and RANK == WORLD - 1:
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments)

        setattr(*places[place], deadly)
    steps = int(os.environ.get("STEPS", 8))
    options = {"max_steps": steps, "sync_steps": 3, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    trainer = synced(folder, **options)
    (folder / "started").touch()
    trainer.train(last_whole_checkpoint(folder) is not None)
    torch.save(weights(trainer.model), folder / f"weights-{RANK}.pt")


if __name__ == "__main__":
    job, folder = sys.argv[1], Path(sys.argv[2])
    if RANK == 0:
        saved(tiny_model(), folder / "saved")
    if job.startswith("zero"):
        from deepspeed import DeepSpeedEngine

        # Accelerate picks DeepSpeed only for accelerators too.
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
        zero = {
            "stage": int(job[-1]),
            "stage3_gather_16bit_weights_on_model_save": True,
            "stage3_param_persistence_threshold": 0,
        }
        zero |= {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000}
        sizes = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        ENGINE.update(deepspeed={"zero_optimization": zero, **dict.fromkeys(sizes, "auto")}, use_cpu=False)
        train_and_resume(folder, DeepSpeedEngine)
        fit(folder)
        grpo(folder)
    elif job == "fsdp":
        use_fsdp2_on_the_cpu()
        train_and_resume(folder, FSDPModule)
        rewards_are_whole(folder)
        on_servers(folder)
        fit(folder)
    elif job == "ddp":
        train_and_resume(folder, DistributedDataParallel)
        fit(folder)
        grpo(folder)
        multimodal(folder)
        survive(folder / "unbroken")
    else:
        survive(folder)
