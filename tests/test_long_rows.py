"""Long rows: the attention that they ask for, LongRoPE, and the experts' balancing loss."""

import random

import pytest
import torch
from tiny import ARCHITECTURES, assert_close, flat_gradient, logs, plain_logits, synced, tiny_model, wrap
from torch.utils._python_dispatch import TorchDispatchMode

from trl_induced_reward.compute.statistics import token_statistics
from trl_induced_reward.protocols import Tokens


class AttentionCalls(TorchDispatchMode):
    """What reaches PyTorch's kernel: the heads of queries and keys, the mask's size, and whether cuDNN may run it."""

    def __init__(self):
        super().__init__()
        self.heads, self.mask_sizes, self.cudnn = set(), [0], set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in func.__name__ and "backward" not in func.__name__:
            self.heads.add((args[0].shape[1], args[1].shape[1]))
            self.mask_sizes.append(0 if kwargs.get("attn_mask") is None else kwargs["attn_mask"].numel())
            self.cudnn.add(torch.backends.cuda.cudnn_sdp_enabled())
        return func(*args, **kwargs or {})


def long_rows():
    """With a shared opening, a shared prompt, short and long completions, a repeat, and a row that begins another."""
    rng = random.Random(0)

    def some(count):
        return tuple(rng.choices(range(3, 16), k=count))

    opening = some(20)
    prompt, completion = opening + some(200), some(300)
    completions = [completion, some(5), some(400), completion, completion[:90], completion[:50] + some(9)]
    return [*(Tokens(prompt, each) for each in completions), Tokens(opening + some(7), some(60)), Tokens((3,), (4,))]


def objective(logits, _=None):
    return logits.sin().sum() / 1000


@pytest.mark.parametrize(
    ("name", "reentrant"),
    [("llama", None), ("llama", False), ("gpt2", False), ("gpt2", True), ("gemma3_text", False)],
    ids=str,
)
def test_long_rows_are_packed_without_padding_or_a_dense_mask(name, reentrant, monkeypatch):
    windows = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
    monkeypatch.setitem(ARCHITECTURES, "gemma3_text", ARCHITECTURES["llama"] | windows)
    positions = {"n_positions" if name == "gpt2" else "max_position_embeddings": 700}
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model, rows = tiny_model(name, **positions, **no_dropout), long_rows()
    plain = sum(objective(plain_logits(model, *row)) for row in rows)
    expected, policy, read = flat_gradient(plain, model), wrap(model), []
    assert not policy.pads(620)
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: read.append(inputs[0].numel()))
    torch.backends.cuda.enable_cudnn_sdp(True)
    with AttentionCalls() as calls:
        with policy.precision():
            loss = policy.loss(rows, objective)
        loss.backward()
    assert_close(loss, plain)
    assert_close(torch.cat([weight.grad.flatten() for weight in model.parameters()]), expected)
    assert read[0] <= 220 + 300 + 5 + 400 + 9 + 67 + 1 and max(calls.mask_sizes) < 256 * 620
    assert calls.cudnn == {False}


def test_a_float32_teacher_never_asks_for_grouped_heads_over_long_rows():
    model, row = tiny_model(max_position_embeddings=700), long_rows()[0]
    teacher = wrap(model)
    teacher.try_fast_paths()
    with AttentionCalls() as calls:
        [scored] = token_statistics(teacher, [row], max_batch_tokens=1000)
    assert calls.heads == {(4, 4)}
    assert_close(scored.taken, plain_logits(model, *row)[range(300), row.completion])


@pytest.fixture
def phi3(monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0, 8.0, 30.0, 60.0]}
    switch = {"original_max_position_embeddings": 8}
    monkeypatch.setitem(ARCHITECTURES, "phi3", ARCHITECTURES["llama"] | switch | {"rope_parameters": rope | switch})
    return tiny_model("phi3")


def test_under_longrope_a_row_gets_what_it_gets_alone(phi3):
    rows = [Tokens((3, 4, 5, 6), tuple(range(5, 5 + count))) for count in (2, 5, 6, 10)]  # 8 and 9 tokens are read
    plain = sum(objective(plain_logits(phi3, *row)) for row in rows)
    loss = wrap(phi3).loss(rows, objective)
    assert_close(1000 * loss, 1000 * plain)
    assert_close(flat_gradient(1000 * loss, phi3), flat_gradient(1000 * plain, phi3), 1e-3)


def test_under_longrope_ratios_are_1_for_rows_that_pass_the_switch_as_they_are_sampled(phi3, tmp_path):
    trainer = synced(tmp_path, phi3, max_steps=1, max_completion_length=10, per_device_train_batch_size=8)
    trainer.train()
    assert logs(trainer)[0]["completions/max_length"] == 10
    assert_close([logs(trainer)[0][f"ratio/{end}"] for end in ("min", "max")], [1, 1], 1e-3)


@pytest.mark.parametrize("keep", [None, torch.tensor([0, 1, 5, 9])], ids=["all", "some"])
def test_each_row_adds_its_own_balancing_loss_for_each_trained_token(keep):
    model = tiny_model("mixtral", router_aux_loss_coef=0.5)
    rows = [Tokens((3, 4, 5, 6), (7, 8, 9)), Tokens((9,), (3, 3)), Tokens((3, 4, 5, 6), (12, 11, 10, 9, 8))]
    inputs = [torch.tensor([row.prompt + row.completion[:-1]]) for row in rows]
    alone = torch.stack([model(ids, output_router_logits=True).aux_loss for ids in inputs])
    plain = 0.5 * alone @ torch.tensor([3.0, 2.0, 5.0] if keep is None else [2.0, 0.0, 2.0])
    loss = wrap(model).loss(rows, lambda logits, _: 0 * logits.sum(), keep)
    assert_close(loss, plain)
    assert_close(flat_gradient(loss, model), flat_gradient(plain, model))
