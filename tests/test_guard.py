"""What the collapse guard reports, what it lets pass, and what it costs."""

import json

import pytest
import torch
from tiny import STOP, synced, tiny_model
from transformers import TrainerCallback

from trl_induced_reward import PatternReward
from trl_induced_reward.callbacks.guard import FATAL, CollapseGuard, Outputs
from trl_induced_reward.trainers import base


def outputs(texts, greedy=True, truncated=False):
    texts = list(texts)
    return Outputs([f"Why {i}?" for i in range(len(texts))], texts, [truncated] * len(texts), 64 * greedy)


def filled(template, count=32, **options):
    return outputs((template.replace("#", str(i)) for i in range(count)), **options)


def after(*checks, **options):
    guard = CollapseGuard(**options)
    for step, each in enumerate(checks):
        guard.check(step, each)
    return guard


@pytest.mark.parametrize(
    ("output", "kind", "remedy"),
    [
        ("?", "are empty", "target_length"),
        ("# yes no " * 8, "loop", "RepetitionReward"),
        ("why #", "copy their prompt", "CopyReward"),
        ("I do not know", "one phrase", "entropy_coef"),
        ("#", "shorter", "target_length='start'"),
        ("a # b c # d e # f g #", "longer", "target_length='start'"),
    ],
)
def test_the_guard_names_each_collapse_and_its_remedy(output, kind, remedy):
    start = filled("Because of #.")
    assert not after(start, start).findings
    findings = after(start, filled(output, truncated=True)).findings
    assert findings.keys() - {"are alike"} == {kind} and remedy in findings[kind]


@pytest.mark.parametrize(
    ("fault", "kind", "before", "now", "warns"),
    [
        ("I'm not sure.", "one phrase", 24, 29, False),
        ("I'm not sure.", "one phrase", 24, 31, True),
        ("I'm not sure.", "one phrase", 16, 26, True),
        ("I'm not sure.", "one phrase", 6, 16, False),
        ("Why {}?", "copy their prompt", 32, 40, True),
        ("Why {}?", "copy their prompt", 38, 40, False),
        ("It is {0}, is {0}, is {0}, is {0}, is {0}", "loop", 1, 11, True),
    ],
)
def test_the_guard_sees_a_fault_spread_that_the_start_already_had(fault, kind, before, now, warns):
    checks = [
        outputs(((fault if i < faulty else "Because of {}.").format(i) for i in range(40)), truncated=True)
        for faulty in (before, now)
    ]
    assert after(*checks).findings.keys() - {"are alike"} == ({kind} if warns else set())


@pytest.mark.parametrize(("empty", "collapses"), [(14, False), (28, True)])
def test_a_rise_that_chance_explains_is_no_finding_among_samples(empty, collapses):
    checks = [outputs(("" if i < count else f"word {i}" for i in range(32)), greedy=False) for count in (8, empty)]
    guard = after(*checks, fatal=FATAL)
    assert ("are empty" in guard.findings) == bool(guard.collapse) == collapses


@pytest.mark.parametrize(
    ("reply", "collapses"),
    [
        ("Sure. What can I do?", True),
        ("Sure. Is # near #a?", False),
        ("| Name | Score |\n|-------|-------|\n| n# | # |", False),
        (json.dumps({"name": "n#", "tags": [], "scores": [{"a": "#"}, {"b": "#"}]}, indent=2), False),
        ("👍", False),
    ],
)
def test_the_same_reply_is_a_collapse_and_the_same_format_is_not(reply, collapses):
    checks = [filled(text, greedy=False) for text in ("It is #, or #b too.", reply)]
    assert bool(after(*checks, fatal=FATAL | {"are alike"}).collapse) == collapses


def test_samples_and_greedy_outputs_are_each_compared_with_their_own_kind():
    greedy, samples = filled("no " * 9, truncated=True), filled("Because of #.", greedy=False)
    assert not after(samples, greedy, samples, greedy).findings


@pytest.mark.parametrize(
    ("teachers", "findings"), [("Thanks for your letter about #.", []), ("As to #, yes.", ["one phrase"])]
)
def test_what_the_policy_has_from_its_teacher_is_no_collapse(teachers, findings):
    checks = filled("It is # now, surely."), filled("Thanks for your letter about #.")
    assert list(after(*checks, teacher=lambda limit: filled(teachers)).findings) == findings


def flat_model():
    """It samples words evenly, and its greedy output is empty."""
    model = tiny_model("phi")
    model.lm_head.weight.data[:] = 0
    model.lm_head.bias.data[:] = 0
    model.lm_head.bias.data[STOP] = 0.01
    return model


def test_greedy_loops_are_reported_while_the_samples_look_healthy(tmp_path):
    class Favouring(TrainerCallback):
        @torch.no_grad()
        def on_optimizer_step(self, args, state, control, model, **_):
            model.lm_head.bias[5] = 0.02

    options = {"max_steps": 4, "probe_steps": 2, "learning_rate": 1e-6, "per_device_train_batch_size": 16}
    trainer = synced(tmp_path, flat_model(), PatternReward("a"), extra={"callbacks": [Favouring()]}, **options)
    trainer.train()
    assert trainer.guard.findings["loop"].startswith("Step 2, with greedy decoding: 100% of outputs loop (0% at")
    assert trainer.failure is None and trainer.state.global_step == 4


def test_beside_a_healthy_runs_samples_the_guard_decodes_only_short_probes(tmp_path, monkeypatch):
    asked, generate = [], base.generate
    monkeypatch.setattr(base, "generate", lambda *a, **k: asked.append(a[2].max_new_tokens) or generate(*a, **k))
    options = {"max_steps": 3, "probe_steps": 2, "learning_rate": 1e-6, "max_completion_length": 80}
    model = flat_model()
    model.config.max_position_embeddings = 256
    synced(tmp_path, model, PatternReward("a"), **options).train()
    assert asked == [64, 64, 64]


@pytest.mark.parametrize("again", ["I like the #. I like the #.", "我很喜欢#。我很喜欢#。"])
def test_greedy_outputs_that_start_to_repeat_and_still_end_get_a_warning(again):
    def replies(repeating):
        return outputs(
            [(again if i < repeating else "Then # is near, I hear.").replace("#", str(i)) for i in range(32)]
        )

    guard = after(replies(1), replies(9))
    assert "28% of outputs repeat themselves (3% at the start)" in guard.findings["repeat themselves"]
    assert guard.collapse is None and not after(replies(1), replies(4)).findings
