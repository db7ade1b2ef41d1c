import copy
import pickle

import pytest
import torch
from on_gpu import host_waits
from peft import LoraConfig
from tiny import (
    ARCHITECTURES,
    ONE_SGD_STEP,
    PAIRS,
    assert_close,
    flat,
    ids_of,
    logs,
    saved,
    settings,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)

from trl_induced_reward import InducedRewardModel, OfflineGOLDConfig, OfflineGOLDTrainer
from trl_induced_reward.compute.budget import SamplerBudget
from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.pipeline.rewards import training_rewards
from trl_induced_reward.protocols import Decoding

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_float32_step_equals_the_cpus(name, tmp_path):
    from accelerate.state import AcceleratorState

    model = tiny_model(name)
    expected = step_taken(synced(tmp_path, copy.deepcopy(model), **ONE_SGD_STEP))
    AcceleratorState._reset_state(reset_partial_state=True)
    trainer = synced(tmp_path, model, **ONE_SGD_STEP, use_cpu=False)
    assert trainer.model.device.type == "cuda"
    assert_close(step_taken(trainer), expected, 2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"bf16": None},
        {"bf16": False, "fp16": True},
        {"bf16": True, "frozen_dtype": "bfloat16", "offload_frozen": True, "beta": 0.1},
        {"bf16": True, "rollout_device": "cuda:0", "steps_per_generation": 1},
        {"bf16": True, "extra": {"peft_config": LoraConfig(target_modules="all-linear")}},
    ],
    ids=["default", "fp16", "offloaded", "overlapped", "lora"],
)
def test_ratios_are_1_after_each_sync_in_mixed_precision(kind, options, tmp_path):
    trainer = synced(tmp_path, tiny_model(kind), use_cpu=False, max_steps=6, sync_steps=2, **copy.deepcopy(options))
    assert trainer._policy.model.autocast is not None and trainer._policy.model.packs
    step = step_taken(trainer)
    assert step.isfinite().all() and step.any()
    for entry in logs(trainer)[::2]:
        assert entry["ratio/mean"] == pytest.approx(1, abs=0.03) and entry["effective_sample_size"] > 0.99
    if options.get("offload_frozen"):
        assert trainer.sampler.model.module.device.type == "cpu"


def test_sampling_on_the_cpu_beside_an_update_on_the_gpu(kind, tmp_path):
    runs = [synced(tmp_path, tiny_model(kind), use_cpu=False, optim="sgd", rollout_device=d) for d in (None, "cpu")]
    assert_close(*map(step_taken, runs), 1e-3)


def test_sampling_does_not_wait_for_the_host_at_each_token(kind):
    model = wrap(tiny_model(kind).cuda())
    prompts = [ids_of(row["prompt"]) for row in PAIRS]

    def waits(tokens):
        with host_waits() as places:
            sample(model, prompts, Decoding(tokens, temperature=1.0, top_p=0.9, stop_bias=-1000))
        return len(places)

    waits(2)
    assert 0 < waits(80) - waits(16) <= 4 * 3  # once in 16 tokens: random numbers in, tokens and log-probabilities out


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_rows_that_wait_for_room_get_the_cpus_tokens(name):
    module, decoding = tiny_model(name), Decoding(40, temperature=1.0)
    prompts = [ids_of(row["prompt"]) for row in PAIRS] * 4
    expected = [drawn.ids for drawn in sample(wrap(module), prompts, decoding)]
    model = wrap(module.cuda())
    with model.inference():
        memory = 8 * SamplerBudget(model, decoding).row_bytes(6)
    assert [drawn.ids for drawn in sample(model, prompts, decoding, memory=memory)] == expected


def test_the_sampler_keeps_to_its_memory_and_away_from_cudnn():
    model = wrap(tiny_model(num_hidden_layers=8, head_dim=64, max_position_embeddings=512).cuda())
    model.autocast = torch.bfloat16
    torch.backends.cuda.enable_cudnn_sdp(True)
    sample(model, [(3, 4, 5)] * 8, Decoding(4, temperature=1.0))
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    before, memory = torch.cuda.memory_allocated(), 2**23
    torch.cuda.reset_peak_memory_stats()
    sample(model, [(3, 4, 5)] * 20, Decoding(80, temperature=1.0, stop_bias=-1000), memory=memory)
    assert memory / 2 < torch.cuda.max_memory_allocated() - before < memory / 0.8


def test_a_reward_places_itself_and_pickles_on_the_cpu(kind):
    reward = InducedRewardModel(tiny_model(kind), word_tokenizer())
    scores = reward(["a b"], ["c d"])
    received = pickle.loads(pickle.dumps(reward))
    assert (reward._model.device.type, received._model.device.type) == ("cuda", "cpu")
    assert_close(received(["a b"], ["c d"]), scores)


def test_gold_resumes(tmp_path):
    def trainer():
        options = settings(
            tmp_path, use_cpu=False, max_steps=4, sync_steps=2, save_strategy="steps", save_steps=3, optim="sgd"
        )
        return OfflineGOLDTrainer(
            tiny_model("t5"), OfflineGOLDConfig(**options), PAIRS, processing_class=word_tokenizer()
        )

    unbroken, resumed = trainer(), trainer()
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-3")
    assert_close(flat(resumed.model), flat(unbroken.model))


def test_the_command_loads_no_part_of_an_offloaded_teacher_onto_the_gpu(tmp_path):
    options = {"dataset_name": "unread", "reward_model": saved(tiny_model().bfloat16(), tmp_path / "teacher")}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_allocated()
    [offloaded], _ = training_rewards(options | {"offload_frozen": True})
    assert torch.cuda.max_memory_allocated() == before and offloaded._model.module.dtype == torch.bfloat16
    offloaded(["a b"], ["c d"])
    assert torch.cuda.max_memory_allocated() > before
