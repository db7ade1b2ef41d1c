"""The main paths on a GPU, as a user takes them: in bfloat16, with models loaded by name."""

import json

import pytest
import torch
import torch.distributed as dist
from datasets import Dataset
from on_gpu import ON_GPU, counting, host_waits, memory_left, needs_two_gpus, synced_on_gpu
from peft import LoraConfig
from stand_in import StandIn
from tiny import (
    PAIRS,
    PROMPTS,
    assert_close,
    byte_tokenizer,
    flat,
    logs,
    saved,
    settings,
    step_taken,
    tiny_model,
    word_tokenizer,
)
from tiny_judge import saved_judge
from transformers import BitsAndBytesConfig
from trl import GRPOConfig

from trl_induced_reward import (
    DenseGRPOTrainer,
    InducedRewardConfig,
    InducedRewardModel,
    InducedRewardTrainer,
    JudgeReward,
    OfflineGOLDTrainer,
    RatioReward,
    RoutedReward,
    SelfTrainingTrainer,
    ServedRewardModel,
    load_reward,
)
from trl_induced_reward.cli import main
from trl_induced_reward.compute.budget import frozen_token_bytes
from trl_induced_reward.compute.decoding import start_decoding
from trl_induced_reward.compute.head import Head
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.protocols import Decoding
from trl_induced_reward.trainers.base import TokenTrainer

pytestmark = pytest.mark.gpu

DATA = [{**row, "kind": "xy"[i % 2]} for i, row in enumerate(PROMPTS)]
PLACES = {
    "together": {},
    "second GPU": {"rollout_device": "cuda:1", "steps_per_generation": 1},
    "offloaded": {"offload_frozen": True},
    "host": {"rollout_device": "cpu"},
}


def all_linear():
    return LoraConfig(target_modules="all-linear")


def verifier(completions, **_):
    return [float("a" in completion) for completion in completions]


verifier.kind = "verifier"


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    root, other = tmp_path_factory.mktemp("models"), byte_tokenizer()
    alike = enumerate(["policy", "teacher", "base"])
    return {name: saved(tiny_model("qwen3", seed).bfloat16(), root / name) for seed, name in alike} | {
        "judge": saved_judge(root / "judge")[0],
        "stops": saved(tiny_model("qwen3", 1, eos_token_id=[1, 15]).bfloat16(), root / "stops"),
        "other": saved(tiny_model("llama", 3, vocab_size=len(other)).bfloat16(), root / "other", other),
    }


@pytest.fixture
def prompts_file(tmp_path):
    rows = [{"prompt": f"{first} {second}"} for first in "abcdef" for second in "abcdef"]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "prompts.jsonl"


def reward_of(kind, names, **loading):
    def model(name):
        return InducedRewardModel.from_pretrained(names[name], **loading)

    def judge():
        return JudgeReward(names["judge"], ["Is the reply polite?", "Does it ramble?"], **loading)

    return {
        "own": lambda: None,
        "teacher": lambda: model("teacher"),
        "other tokenizer": lambda: model("other"),
        "other stop token": lambda: model("stops"),
        "judge": judge,
        "verifier": lambda: [model("teacher"), verifier],
        "ratio": lambda: RatioReward(model("teacher"), model("base")),
        "routed": lambda: RoutedReward({"x": [model("teacher")], "y": [model("other"), judge()]}, column="kind"),
    }[kind]()


def trainer_of(folder, names, reward, lora=False, **options):
    if options.get("rollout_device") == "cuda:1" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    extra = {"eval_dataset": DATA[:2], "peft_config": all_linear() if lora else None}
    options = {"max_steps": 3, "sync_steps": 2, "beta": 0.1} | options
    return synced_on_gpu(folder, names["policy"], reward, DATA, extra=extra, **options)


def check_run(trainer):
    step = step_taken(trainer)
    assert trainer.model.device.type == "cuda" and step.isfinite().all() and step.any()
    assert all(entry["ratio/mean"] == pytest.approx(1, abs=0.05) for entry in logs(trainer)[::2])
    assert trainer.evaluate()


@needs_two_gpus
@pytest.mark.parametrize("kind", ["teacher", "judge", "ratio", "routed"])
def test_scores_equal_the_cpus_on_either_gpu(kind, names):
    expected, *others = (
        reward_of(kind, names, device=device, dtype="float32")(
            ["a b " * 20, "d"], ["c d. " * 9, "e f"], kind=["x", "y"]
        )
        for device in ("cpu", "cuda", "cuda:1")
    )
    for scores in others:
        assert_close(scores, expected, 1e-3)


@pytest.mark.parametrize(
    ("kind", "place"),
    [
        *((kind, place) for kind in ("routed", "ratio") for place in PLACES),
        *((kind, "together") for kind in ("own", "teacher", "other tokenizer", "judge", "verifier")),
        ("verifier", "second GPU"),
    ],
)
def test_each_reward_trains_wherever_the_frozen_models_are(kind, place, names, tmp_path):
    check_run(trainer_of(tmp_path, names, reward_of(kind, names), **PLACES[place]))


@pytest.mark.parametrize("place", PLACES)
def test_lora_resumes(place, names, tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1, "activation_checkpointing": True, **PLACES[place]}
    unbroken = trainer_of(tmp_path, names, reward_of("teacher", names), lora=True, **options)
    unbroken.train()
    resumed = trainer_of(tmp_path, names, reward_of("teacher", names), lora=True, **options)
    resumed.train(tmp_path / "checkpoint-1")
    assert_close(flat(resumed.model), flat(unbroken.model))


def split_with(device):
    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    return first | dict.fromkeys(["model.layers.1", "model.norm", "lm_head"], device)


@pytest.mark.parametrize("kind", ["teacher", "other tokenizer", "judge"])
@pytest.mark.parametrize("device", [pytest.param(1, marks=needs_two_gpus), "cpu"])
def test_a_reward_that_is_split_over_devices_trains_a_policy(kind, device, names, tmp_path):
    check_run(trainer_of(tmp_path, names, reward_of(kind, names, device_map=split_with(device))))


@needs_two_gpus
@pytest.mark.parametrize("lora", [False, True])
def test_a_policy_that_is_split_over_devices_trains(lora, names, tmp_path):
    loading = {"device_map": split_with(1)}
    check_run(trainer_of(tmp_path, names, reward_of("teacher", names), lora, model_init_kwargs=loading))


def test_a_teacher_writes_the_rows(names, tmp_path):
    trainer = trainer_of(tmp_path, names, reward_of("other tokenizer", names), teacher_rows=True)
    assert step_taken(trainer).any() and logs(trainer)[0]["teacher/rows"] == 1


@pytest.mark.parametrize("options", [{}, {"fp16": True}, {"offload_frozen": True}], ids=["bf16", "fp16", "offloaded"])
@pytest.mark.parametrize("trainer_class", [InducedRewardTrainer, OfflineGOLDTrainer, SelfTrainingTrainer])
def test_the_other_trainers_train_and_save(trainer_class, options, names, tmp_path):
    fits = trainer_class is InducedRewardTrainer
    config = trainer_class.config_class(**settings(tmp_path, **ON_GPU | options, **{"num_samples": 16} if fits else {}))
    trainer = trainer_class(names["policy"], args=config, train_dataset=PAIRS, eval_dataset=PAIRS[:2])
    trainer.train(), trainer.evaluate(), trainer.save_model()
    assert torch.equal(flat(load_model(tmp_path)), flat(trainer.model))
    if fits:
        assert step_taken(synced_on_gpu(tmp_path / "rl", str(tmp_path), load_reward(tmp_path), **options)).any()


@pytest.mark.parametrize("kind", ["teacher", "judge"])
def test_dense_grpo_trains(kind, names, tmp_path):
    config = GRPOConfig(**settings(tmp_path, use_cpu=False, bf16=True, num_generations=2))
    config._n_gpu = 1  # TRL would use DataParallel
    trainer = DenseGRPOTrainer(names["policy"], reward_of(kind, names), config, train_dataset=Dataset.from_list(DATA))
    assert step_taken(trainer).any()


@pytest.mark.parametrize("bits", [None, 4])
def test_a_fitted_reward_shares_its_trainers_base_and_precision(bits, names, tmp_path):
    loading = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)} if bits else {}
    config = InducedRewardConfig(**settings(tmp_path, **ON_GPU, num_samples=8, model_init_kwargs=loading))
    trainer = InducedRewardTrainer(names["policy"], config, PAIRS, peft_config=all_linear())
    trainer.train()
    model = trainer.reward.language_model
    assert model.module.get_input_embeddings().weight is trainer.model.get_input_embeddings().weight
    assert model.device.type == "cuda" and model.autocast == torch.bfloat16


@pytest.mark.parametrize("way", ["teacher", "ratio", "judge", "command"])
def test_a_reward_model_that_is_larger_than_the_gpu_is_offloaded(way, names, prompts_file, tmp_path):
    shape = {"hidden_size": 64, "intermediate_size": 1024, "num_hidden_layers": 12}  # 4.9 MB in bfloat16
    large = saved(tiny_model("qwen3", 1, **shape).bfloat16(), tmp_path / "large")
    rewards = {
        "teacher": lambda: InducedRewardModel(large),
        "ratio": lambda: RatioReward(large, names["base"]),
        "judge": lambda: JudgeReward(saved_judge(tmp_path / "judge", **shape)[0], "Polite?", dtype="bfloat16"),
    }
    flags = f"--model_name_or_path {names['policy']} --reward_model {large} --dataset_name {prompts_file}"
    flags += " --max_steps 1 --max_completion_length 2 --per_device_train_batch_size 4 --teacher_rows false"
    with memory_left(4 * 10**6):
        if way == "command":
            main(f"train {flags} --offload_frozen --collapse_guard off --output_dir {tmp_path}/run".split())
        else:
            trainer = trainer_of(tmp_path / "run", names, rewards[way](), offload_frozen=True, max_steps=1)
            trainer.train(), trainer.save_model()
    assert not torch.equal(flat(load_model(tmp_path / "run")), flat(load_model(names["policy"])))


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["qwen3", "mixtral", "mistral", "lfm2"])
def test_long_rows_take_no_quadratic_attention(name, tmp_path):
    policy, teacher = (tiny_model(name, seed, max_position_embeddings=512) for seed in range(2))
    data = [{"prompt": "a b c " * 45 + word} for word in "abcd"]
    options = {"num_generations": 2, "activation_checkpointing": True, "max_steps": 1}
    trainer = synced_on_gpu(tmp_path, policy, InducedRewardModel(teacher.bfloat16(), word_tokenizer()), data, **options)
    with counting() as counts:
        assert step_taken(trainer).isfinite().all()
    assert counts.attention.total() and not counts.attention["math"]


@pytest.mark.simulated
def test_a_gpu_without_bfloat16_takes_no_quadratic_attention_unplanned(tmp_path, monkeypatch):
    from simulated_gpu import properties

    name = saved(tiny_model("qwen3", max_position_embeddings=1024).bfloat16(), tmp_path / "model")
    planned = frozen_token_bytes(InducedRewardModel(name).language_model, 1000)
    monkeypatch.setattr(properties, "major", 7)
    for loading in ({}, {"dtype": "float16"}):
        reward = InducedRewardModel.from_pretrained(name, reduction="sum", **loading)
        model = reward.language_model
        model.try_fast_paths(), sample(model, [(3, 4)], Decoding(1))  # the self-checks use short rows
        with counting() as counts:
            reward(["a b " * 300], ["c d"])
            with model.inference():
                start_decoding(model, model.head, [(3, 4) * 300], 1)
        assert counts.attention.keys() == {"efficient"}
    trainer = synced_on_gpu(tmp_path, name, extra={"peft_config": all_linear()})
    assert not trainer.args.bf16 and trainer.model.get_input_embeddings().weight.dtype == torch.float32
    forced = InducedRewardModel.from_pretrained(name, dtype="bfloat16").language_model
    assert frozen_token_bytes(forced, 1000) - planned >= 4 * 1000 * forced.config.num_attention_heads


@pytest.mark.simulated
def test_evaluation_casts_no_weight_again_for_each_token(names, tmp_path):
    trainer = trainer_of(tmp_path, names, None)

    def launches(model, tokens):
        with counting() as counts:
            sample(model, [(3, 4, 5), (4, 5)], Decoding(tokens, 1.0, stop_bias=-1000))
        return counts.launches.total()

    models = trainer.readable_model(), trainer.sampler.model  # the second one's weights were cast when it was made
    launches(models[0], 1)
    policy, behavior = (launches(model, 12) - launches(model, 4) for model in models)
    assert policy <= behavior


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("teacher", {"beta": 0.0}),
        ("teacher", {"target_length": 3, "probe_steps": 1, "activation_checkpointing": True, "lora": True}),
        ("teacher", PLACES["host"]),
        ("other stop token", {}),
        ("other tokenizer", {}),
        ("ratio", PLACES["offloaded"]),
        ("routed", {}),
        ("served", {}),
    ],
)
def test_an_update_pass_seldom_waits_for_the_device(kind, options, names, tmp_path, monkeypatch):
    def a_chunk_for_two_tokens(head, states):
        return [slice(start, start + 2) for start in range(0, len(states), 2)]

    def counted_step(*args, training_step=TokenTrainer.training_step):
        with host_waits() as waits:
            loss = training_step(*args)
        passes.append(waits)
        return loss

    passes = []
    monkeypatch.setattr(Head, "chunks", a_chunk_for_two_tokens)
    monkeypatch.setattr(TokenTrainer, "training_step", counted_step)
    with StandIn(names["teacher"]) as server:
        reward = ServedRewardModel(server.url) if kind == "served" else reward_of(kind, names)
        trainer_of(tmp_path, names, reward, max_steps=2, **options).train()
    assert len(passes) == 2 and len(max(passes, key=len)) <= 2, passes


LORA = "--use_peft --lora_target_modules all-linear"
FSDP = {
    "ACCELERATE_USE_FSDP": "true",
    "FSDP_VERSION": "2",
    "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
    "FSDP_RESHARD_AFTER_FORWARD": "true",
    "FSDP_STATE_DICT_TYPE": "FULL_STATE_DICT",
    "FSDP_CPU_RAM_EFFICIENT_LOADING": "true",
}
LAUNCHES = {
    "merged LoRA": ({}, f"{LORA} --merge_adapter", "Peft"),  # one process gets no DDP wrapper
    "FSDP2": (FSDP, "", "FSDP"),
    "FSDP2 with LoRA": (FSDP, LORA, "FSDP"),
    "FSDP2 with offloading": (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, "", "FSDP"),
}


@pytest.fixture
def one_rank(monkeypatch):
    """The variables that `accelerate launch` sets for one process. gloo stands in for NCCL."""
    start = dist.init_process_group
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", lambda *_, **__: start("cuda:gloo,cpu:gloo", **alone))
    for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "GLOO_SOCKET_IFNAME": "lo"}.items():
        monkeypatch.setenv(name, str(value))
    yield
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.simulated
@pytest.mark.parametrize("launch", LAUNCHES)
def test_the_command_trains_under_the_launcher(launch, one_rank, names, prompts_file, tmp_path, monkeypatch):
    variables, flags, wrapper = LAUNCHES[launch]
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    trainers, collect = [], TokenTrainer.get_batch_samples
    monkeypatch.setattr(TokenTrainer, "get_batch_samples", lambda *call: trainers.append(call[0]) or collect(*call))
    flags += f" --model_name_or_path {names['policy']} --reward_model {names['teacher']} --dataset_name {prompts_file}"
    flags += " --max_steps 2 --logging_steps 1 --per_device_train_batch_size 4 --max_completion_length 4"
    main(f"train {flags} --teacher_rows false --output_dir {tmp_path}/run".split())
    first = logs(trainers[-1])[0]
    assert type(trainers[-1].model_wrapped).__name__.startswith(wrapper)
    assert first["grad_norm"] > 0 and first["ratio/mean"] == pytest.approx(1, abs=0.05)
    assert flat(load_model(tmp_path / "run")).isfinite().all()
