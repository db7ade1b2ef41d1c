from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny import ONE_SGD_STEP, PROMPTS, assert_close, step_taken, synced, tiny_model, wrap
from torch.profiler import profile

from trl_induced_reward.compute import budget
from trl_induced_reward.compute.memory import Shards, Workload, measure_activations, plan_memory
from trl_induced_reward.compute.statistics import batches
from trl_induced_reward.protocols import Decoding, Tokens

CPU = torch.device("cpu")
MB = 2**20


@pytest.fixture
def device(monkeypatch):
    """Stands in for a GPU that holds `used` bytes and has `free` more."""
    state = SimpleNamespace(used=0, free=2**40)
    monkeypatch.setattr(budget, "kind_of", lambda _: "accelerator")
    monkeypatch.setattr(budget, "free_memory", lambda _: state.free)
    monkeypatch.setattr(budget, "used_memory", lambda _: state.used)
    monkeypatch.setattr("psutil.swap_memory", lambda: SimpleNamespace(free=0))
    return state


def trained_names(model):
    return {name for name, weight in model.module.named_parameters() if weight.requires_grad}


def weight_bytes(model):
    return sum(weight.nbytes for weight in model.module.parameters())


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 900, "job/memory.current": 500}),
        ("0::/hidden", {"memory.max": 900, "memory.current": 500}),
        (
            "5:cpu:/\n4:memory:/job",
            {"memory/job/memory.limit_in_bytes": 900, "memory/job/memory.usage_in_bytes": 500},
        ),
    ],
    ids=["a_parents_limit", "in_a_container", "version_1"],
)
def test_free_host_memory_obeys_a_cgroups_limit(groups, files, tmp_path, monkeypatch):
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text("anon 400\nfile 100\ntotal_cache 100\n")
    (tmp_path / "own").write_text(groups + "\n")
    monkeypatch.setattr(budget, "_CGROUPS", tmp_path)
    monkeypatch.setattr(budget, "_OWN_CGROUPS", tmp_path / "own")
    assert budget.free_memory(CPU) == 900 - 500 + 100


def test_free_gpu_memory_counts_what_pytorch_keeps_for_reuse(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (100, 1000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 700)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 400)
    assert budget.free_memory(torch.device("cuda", 0)) == 400


def test_frozen_passes_shrink_with_the_free_memory(device):
    model, rows = wrap(tiny_model()), [Tokens((3, 4, i), (5,) * 13) for i in range(16)]
    assert [len(batch) for batch in batches(model, rows)] == [16]
    device.free = 2 * 64 * budget.frozen_token_bytes(model, 16)
    assert [len(batch) for batch in batches(model, rows)] == [4] * 4


@pytest.mark.parametrize(
    ("name", "lora", "autocast"),
    [
        ("qwen3", False, None),
        ("qwen3", True, torch.bfloat16),
        ("gemma2", False, None),
        ("mixtral", False, None),
        pytest.param("t5", False, None, marks=pytest.mark.slow),
    ],
)
def test_a_short_row_predicts_the_activations_of_long_ones(name, lora, autocast):
    module = tiny_model(name)
    model = wrap(get_peft_model(module, LoraConfig(target_modules="all-linear")) if lora else module)
    model.autocast = autocast
    measured = measure_activations(model, trained_names(model))
    rows = [Tokens((3 + i,) * 60, (5,) * 60) for i in range(4)]
    model.states(rows)
    with profile(profile_memory=True) as allocations, model.precision():
        states = model.states(rows)
    held = sum(event.self_cpu_memory_usage for event in allocations.events())
    expected = 480 * (measured.per_token + 120 * measured.per_pair) + measured.cast_weights
    assert states.requires_grad and expected == pytest.approx(held, rel=0.2)
    assert (measured.cast_weights > 0) == bool(autocast)


def test_a_frozen_copy_stands_in_for_a_sharded_policy():
    model = wrap(tiny_model())
    copy = model.frozen()
    assert measure_activations(copy, trained_names(model)) == measure_activations(model, trained_names(model))
    assert not trained_names(copy)


def test_passes_shrink_and_then_checkpointing_comes_on_as_memory_falls(device):
    model = wrap(tiny_model(num_hidden_layers=8, vocab_size=1000))
    work = Workload(model, longest_row=4096, rows=16)
    roomy = plan_memory(work, model)
    assert (roomy.max_batch_tokens, roomy.activation_checkpointing) == (16384, False)
    fixed, row = roomy.peak - roomy.parts["activations"], roomy.parts["activations"] // 4

    device.free = fixed + 2 * row
    plan = plan_memory(work, model)
    assert (plan.max_batch_tokens, plan.activation_checkpointing) == (4096, False) and plan.peak < device.free
    assert plan_memory(work, model, max_batch_tokens=16384).activation_checkpointing

    device.free = fixed + row // 2
    plan = plan_memory(work, model)
    assert plan.activation_checkpointing and plan.peak < device.free and "will not fit" not in str(plan)
    plan = plan_memory(work, model, checkpointing=False)
    assert not plan.activation_checkpointing and "will not fit: lower max_completion_length" in str(plan)


def test_only_a_run_that_cannot_fit_is_refused(device):
    model = wrap(tiny_model())
    work, size = Workload(model, 64, 4, frozen={"teachers": [model.frozen()]}), weight_bytes(model)
    device.used, device.free = 2 * size, 3 * size  # for the gradients and two moments
    plan_memory(work, model)
    device.free -= 1
    with pytest.raises(ValueError, match=r"cannot fit on cpu.*optimizer.*peft_config"):
        plan_memory(work, model)

    device.used, device.free = 4 * size, size
    plan_memory(work, model, held=[torch.empty(2 * size, dtype=torch.uint8)])  # a second `train` has its optimizer


def test_shared_weights_count_once_and_shards_divide(device):
    model = wrap(get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear")))
    adapter = sum(weight.nbytes for weight in model.module.parameters() if weight.requires_grad)
    frozen = {"copies": [model.frozen(), model.frozen()]}
    parts = plan_memory(Workload(model, 64, 4, shards=Shards(4, 2, 0), accumulates=True, frozen=frozen), model).parts
    expected = {"policy": weight_bytes(model) // 4, "copies": 2 * adapter, "gradients": adapter // 2, "optimizer": 0}
    assert {name: parts[name] for name in expected} == expected


def test_a_sampler_that_runs_beside_the_update_shares_the_memory_with_it(device):
    model, device.free = wrap(tiny_model(vocab_size=1000)), 1024 * MB
    sampling = {"sampler": model.frozen(), "decoding": Decoding(4000), "sampled_rows": 2000}
    in_turn, beside = (plan_memory(Workload(model, 4096, 16, **sampling, samples_meanwhile=x), model) for x in (0, 1))
    assert "activations" not in in_turn.parts and 0.7 * device.free < in_turn.peak < device.free
    assert beside.parts["activations"] and beside.parts["sampler's cache"] and beside.peak < device.free


def test_a_trainer_says_what_it_expects_and_checkpoints_for_its_one_long_row(device, tmp_path, caplog):
    def trainer():
        data = [*PROMPTS * 200, {"prompt": "a b " * 50}]
        return synced(tmp_path, tiny_model(num_hidden_layers=4), data=data, **ONE_SGD_STEP)

    roomy, tight = trainer(), trainer()
    expected, plan = step_taken(roomy), roomy.memory_plan
    assert str(plan) in caplog.text and not roomy.args.checkpointing
    device.free = plan.peak - plan.parts["activations"] * 3 // 4
    assert_close(step_taken(tight), expected)
    assert tight.args.checkpointing and tight.memory_plan.max_batch_tokens < 4 * 106


def test_a_trainer_refuses_a_run_that_cannot_fit_before_it_samples(device, tmp_path):
    trainer, device.free = synced(tmp_path), 1000
    trainer.sampler.sample = None
    with pytest.raises(ValueError, match="cannot fit"):
        trainer.train()
