"""The simulated GPU is faithful: right programs give the CPU's numbers, and programs that CUDA refuses fail.

The tests that are not marked `simulated` run on a real GPU too, which checks the rules that they state.
"""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from accelerate.state import AcceleratorState
from on_gpu import counting, host_waits, memory_left, needs_two_gpus
from tiny import flat, tiny_model
from transformers import Trainer, TrainingArguments

pytestmark = pytest.mark.gpu
gpu, cpu = partial(torch.rand, device="cuda"), torch.rand

REFUSED = {
    "add": lambda: gpu(3) + cpu(3),
    "add one element": lambda: gpu(3) + cpu(1),
    "add into the host": lambda: cpu(3).add_(gpu(3)),
    "host vector by device scalar": lambda: cpu(3) * gpu(()),
    "add into a host scalar": lambda: cpu(()).add_(gpu(())),
    "cat": lambda: torch.cat([gpu(3), cpu(3)]),
    "stack scalars": lambda: torch.stack([gpu(()), cpu(())]),
    "matmul": lambda: gpu(3, 3) @ cpu(3, 3),
    "numpy": lambda: gpu(3).numpy(),
    "host by device index": lambda: cpu(3)[torch.tensor([0, 1], device="cuda")],
    "put": lambda: gpu(3).__setitem__(torch.tensor([0, 1]), cpu(2)),
    "gather": lambda: gpu(3).gather(0, torch.tensor([0])),
    "index_select": lambda: gpu(3).index_select(0, torch.tensor([0])),
    "embedding": lambda: F.embedding(torch.tensor([0]), gpu(3, 3)),
    "where": lambda: torch.where(cpu(3) > 0, gpu(3), gpu(3)),
    "masked_fill": lambda: gpu(3).masked_fill(cpu(3) > 0, 1),
    "two devices": lambda: gpu(3) + gpu(3).to("cuda:1"),
    "host generator": lambda: gpu(3, generator=torch.Generator()),
    "device generator": lambda: cpu(3, generator=torch.Generator("cuda")),
    "multinomial": lambda: torch.multinomial(gpu(3), 1, generator=torch.Generator()),
    "integer matmul": lambda: gpu(2, 2).long() @ gpu(2, 2).long(),
    "missing device": lambda: cpu(3).to(f"cuda:{torch.cuda.device_count()}"),
    "repeat_interleave": lambda: gpu(2).repeat_interleave(torch.tensor([1, 2])),
    "host inputs": lambda: tiny_model().cuda()(torch.tensor([[3, 4]])),
}
# Each operation, with its launches and the times that the host waits.
COSTS = {
    "add": (lambda x: x + x, 1, 0),
    "view": (lambda x: x.view(3, 1).T[0], 0, 0),
    "item": (lambda x: x[0].item(), 0, 1),
    "tolist": (lambda x: x.tolist(), 0, 1),
    "to the host": (lambda x: x.cpu(), 0, 1),
    "nonzero": (lambda x: x.nonzero(), 1, 1),
    "boolean index": (lambda x: x[x > 0], 2, 1),
    "host index": (lambda x: x[torch.tensor([0, 1])], 1, 1),
    "blocking copy": (lambda x: cpu(3).cuda(), 0, 1),
    "pinned copy": (lambda x: cpu(3).pin_memory().to("cuda", non_blocking=True), 0, 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_program_that_cuda_refuses_fails(name):
    with pytest.raises((RuntimeError, TypeError), match=r"device|cuda|CUDA"):
        REFUSED[name]()


def test_a_full_device_refuses_more():
    with memory_left(10**6), pytest.raises(torch.OutOfMemoryError):
        gpu(10**7)


def test_what_cuda_takes_from_the_host_is_taken():
    x = torch.tensor([1.0, 2.0, 3.0], device="cuda")
    assert type(x) is torch.Tensor and x.device == torch.device("cuda", 0)
    assert (x + torch.tensor(1.0)).tolist() == [2, 3, 4] and x.where(x > 1, 0.0).tolist() == [0, 2, 3]
    assert x[torch.tensor([0, 2])].tolist() == x[torch.tensor([True, False, True])].tolist() == [1, 3]
    x[[0, 1]] = 5.0
    assert x.tolist() == [5, 5, 3] and x.copy_(torch.ones(3)).tolist() == [1, 1, 1]


@needs_two_gpus
def test_copies_stay_on_their_device():
    x = gpu(3).to("cuda:1")
    torch.save(x, file := io.BytesIO())
    for copied in (copy.deepcopy(x), pickle.loads(pickle.dumps(x)), torch.load(io.BytesIO(file.getvalue()))):
        assert copied.device == x.device and torch.equal(copied, x)


def test_autocast_follows_cudas_rules():
    with torch.autocast("cuda", torch.bfloat16):
        assert (gpu(2, 2) @ gpu(2, 2)).dtype == torch.bfloat16 and gpu(3).bfloat16().softmax(0).dtype == torch.float32


def test_a_device_has_its_own_random_numbers():
    torch.manual_seed(0)
    first, host_state = gpu(3), torch.get_rng_state()
    torch.manual_seed(0)
    assert torch.equal(torch.get_rng_state(), host_state)
    assert torch.equal(gpu(3), first) and not torch.equal(gpu(3), first)


@pytest.mark.simulated
def test_new_memory_holds_nan():
    assert torch.empty(3, device="cuda").isnan().all()


@pytest.mark.parametrize("name", COSTS)
def test_the_host_waits_where_it_would_for_cuda(name):
    x, (operation, _, expected) = gpu(3), COSTS[name]
    with host_waits() as waits:
        operation(x)
    assert len(waits) == expected


@pytest.mark.simulated
@pytest.mark.parametrize("name", COSTS)
def test_launches_and_waits_are_counted(name):
    x, (operation, *expected) = gpu(3), COSTS[name]
    with counting() as counts:
        operation(x)
    assert [counts.launches.total(), counts.syncs.total()] == expected


@pytest.mark.simulated
def test_with_sizes_only_a_model_takes_the_same_memory():
    from simulated_gpu import sizes_only

    def peak():
        model, before = tiny_model(hidden_size=256, intermediate_size=512).cuda(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        model(torch.ones(4, 100, dtype=torch.long, device="cuda")).logits.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    computed = peak()
    with sizes_only():
        assert peak() == pytest.approx(computed, rel=0.01)


@pytest.mark.parametrize("name", ["llama", "t5", "gpt2"])
def test_transformers_generates_the_cpus_tokens(name):
    model, ids = tiny_model(name), torch.tensor([[3, 4, 5], [6, 7, 8]])
    for options in ({}, {"num_beams": 2}):
        expected = model.cpu().generate(ids, max_new_tokens=8, **options)
        assert torch.equal(model.cuda().generate(ids.cuda(), max_new_tokens=8, **options).cpu(), expected)
    assert model.generate(ids.cuda(), max_new_tokens=8, do_sample=True, top_p=0.9).is_cuda


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-6), ({"gradient_checkpointing": True}, 1e-6), ({"bf16": True}, 1e-4), ({"fp16": True}, 2e-3)],
    ids=["float32", "checkpointing", "bf16", "fp16"],
)
def test_transformers_trainer_reaches_the_cpus_weights_and_resumes(options, tolerance, tmp_path):
    def trained(resume=None, **more):
        AcceleratorState._reset_state(reset_partial_state=True)
        args = TrainingArguments(str(tmp_path), max_steps=2, save_steps=1, report_to="none", learning_rate=1e-3, **more)
        args._n_gpu = min(args.n_gpu, 1)
        trainer = Trainer(tiny_model(), args, train_dataset=[{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 8)
        trainer.train(resume)
        return trainer.model

    expected, model = flat(trained(use_cpu=True)), trained(**options)
    assert model.device.type == "cuda" and (flat(model) - expected).abs().mean() < tolerance
    assert (flat(trained(str(tmp_path / "checkpoint-1"), **options)) - flat(model)).abs().mean() < 1e-6
