"""Alignment, rules, combinations, and the mixture that trainers use."""

import json
import math
import random
import subprocess
import sys

import pytest
import torch
from tiny import (
    PAIRS,
    STOP,
    WORDS,
    assert_close,
    byte_tokenizer,
    normalising_tokenizer,
    plain_logits,
    saved,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)
from transformers import AutoModelForSequenceClassification

from trl_induced_reward import (
    AverageReward,
    ContrastReward,
    CopyReward,
    DenseGRPOTrainer,
    InducedRewardModel,
    LengthReward,
    PatternReward,
    ReferenceReward,
    RegressionRewardModel,
    RepetitionReward,
    ReverseReward,
    SparseReward,
    load_reward,
)
from trl_induced_reward.protocols import Rollout, Tokens
from trl_induced_reward.rewards.adapters.alignment import align
from trl_induced_reward.rewards.adapters.calling import call_dense
from trl_induced_reward.rewards.mixture import RewardMixture
from trl_induced_reward.rewards.scoring import Scoring


def induced(seed=0, tokenizer=None, **options):
    tokenizer, options = tokenizer or word_tokenizer(), {"reduction": "balanced", **options}
    return InducedRewardModel(tiny_model(seed=seed, vocab_size=len(tokenizer)), tokenizer, **options)


def encoder_of(tokenizer):
    return wrap(tiny_model(vocab_size=len(tokenizer)), tokenizer).encoder


def test_credit_is_spread_by_characters():
    assert align([4.0, 3.0, 1.0], [(0, 4), (4, 7), (7, 7)], [(0, 1), (1, 4), (5, 7), (7, 7)]) == pytest.approx(
        [1, 3, 3, 1]
    )


@pytest.mark.parametrize("seed", range(20))
def test_alignment_conserves_credit_and_keeps_it_in_place(seed):
    rng = random.Random(seed)
    pieces = [" the", " cat", "  ", " Café", "e\u0301", "漢字", "🙂", "👩‍🔬", "ﬁne", "\n", "①"]
    text = "".join(rng.choices(pieces, k=4)) + " dog " + "".join(rng.choices(pieces, k=4))
    for source, target in ((normalising_tokenizer(), byte_tokenizer()), (byte_tokenizer(), normalising_tokenizer())):
        encoder, ids = encoder_of(target), [*target(text).input_ids, STOP]
        written = encoder.decode(ids)
        spans = encoder.spans(ids, written)
        [scored] = induced(tokenizer=source).score(["a"], [written])
        assert sum(align(scored.credits, scored.spans, spans)) == pytest.approx(scored.score)
        [match] = PatternReward("dog", 1.0).score(["a"], [written])
        paid = [token for token, credit in zip(ids, align(match.credits, match.spans, spans), strict=True) if credit]
        assert encoder.decode(paid).strip() == "dog"


def test_bytes_of_one_character_share_its_credit():
    tokenizer = byte_tokenizer()
    ids = [*tokenizer("a🙂b").input_ids, STOP]
    [match] = PatternReward("🙂", 4.0).score([""], ["a🙂b"])
    assert align(match.credits, match.spans, encoder_of(tokenizer).spans(ids, "a🙂b")) == [0, 1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize(
    ("rule", "completion", "matched"),
    [
        (PatternReward("as an AI"), "As  an ai, as an aid", ["As  an ai"]),
        (PatternReward("c++ (x)"), "I like C++ (x).", ["C++ (x)"]),
        (PatternReward("漢字"), "これは漢字です", ["漢字"]),
        (PatternReward(r"\d+", regex=True), "12 or 345", ["12", "345"]),
        (CopyReward(n=2), "The cat ran on the mat", ["cat", "the", "mat"]),
        (RepetitionReward(n=2), "no way no way no", ["way", "no"]),
    ],
)
def test_rules_pay_where_they_match(rule, completion, matched):
    [credit] = rule.score(["the cat sat on the mat"], [completion])
    assert [completion[start:end] for start, end in credit.spans] == matched
    assert rule(prompts=["the cat sat on the mat"], completions=[completion]) == [-len(matched)]


def test_scalar_rules():
    assert LengthReward(-0.5, target=4)(["", ""], ["a b", "a b c d e"]) == [-1, -0.5]
    assert ReferenceReward("rougeL")(["x"], ["a b c d"], reference=["a c"]) == [pytest.approx(2 / 3)]
    assert ReferenceReward("bleu")(["x"], ["a b c d"], reference=["A b c d"]) == [pytest.approx(1)]


def test_combinations_are_the_arithmetic_of_their_parts():
    first, second, rows = induced(), induced(1, byte_tokenizer()), (["a b"], ["c d e"])
    [x], [y], [unprompted] = first(*rows), second(*rows), first([""], rows[1])
    assert_close(AverageReward([first, second])(*rows), [(x + y) / 2])
    assert_close(ContrastReward(first, second, 0.25)(*rows), [x - 0.25 * y])
    assert_close(ContrastReward(first)(*rows), [x - 0.5 * unprompted])
    assert ReverseReward(first)(*rows, completion_ids=[[5, 6, 7]]) == first(rows[1], rows[0])


def test_every_kind_is_saved_and_loaded(tmp_path):
    rules = [PatternReward("C", 2.0, ignore_case=False), CopyReward(3.0, 1), RepetitionReward(5.0, 1)]
    dense = AverageReward([ContrastReward(induced(), weight=0.2), ContrastReward(induced(), induced(1)), *rules])
    call = {"prompts": ["a b"], "completions": ["c b c"], "gold": ["c b"]}
    kinds = [SparseReward(dense), ReverseReward(induced()), LengthReward(2.0, 1), ReferenceReward("chrf", "gold")]
    for index, reward in enumerate(kinds):
        reward.save_pretrained(tmp_path / str(index))
        assert_close(load_reward(tmp_path / str(index))(**call), reward(**call))


@pytest.mark.slow
def test_the_regression_reward_learns_bleu_and_pays_it_densely_or_at_the_end(kind, tmp_path):
    tokenizer = word_tokenizer(["a", "b"])
    reward = RegressionRewardModel(
        tiny_model(kind, vocab_size=5, initializer_range=0.02, initializer_factor=0.3), tokenizer
    )
    with pytest.raises(ValueError, match="fit"):
        reward(["a"], ["b"])
    reward.fit([{"prompt": "a", "completion": "b b"}], steps=100, learning_rate=3e-3, max_completion_length=3)
    good, bad = reward.score(["a", "a"], ["b b", "a a"])
    assert good.score > bad.score + 0.3 and all(good.credits)
    reward.save_pretrained(tmp_path)
    assert_close(load_reward(tmp_path).score(["a"], ["b b"])[0].credits, good.credits)
    assert_close(
        RegressionRewardModel.from_pretrained(tmp_path, dense=False).score(["a"], ["b b"])[0].credits,
        [0, 0, good.score],
    )


def signals_of(rewards, weights, rows, completions, **options):
    """Each reward's scores for these completions, and each term's signals."""
    encoder, cpu = encoder_of(word_tokenizer()), torch.device("cpu")
    mixture = RewardMixture(
        rewards, weights, Scoring(encoder, cpu, cpu, **{"exact": True, **options}), word_tokenizer()
    )
    rollouts = [
        Rollout(
            row, Tokens(encoder.prompt(row), ids), torch.zeros(len(ids)), encoder.decode(ids), STOP not in ids, None
        )
        for row, ids in zip(rows, completions, strict=True)
    ]
    each = mixture.signals(rollouts)
    return mixture.scores(each), list(each.values())


def test_a_vocabulary_of_the_same_size_with_other_ids_is_seen_to_differ():
    reward = induced(tokenizer=word_tokenizer(WORDS[::-1]), value="logsumexp")
    _, [total] = signals_of(reward, None, PAIRS[:1] * 2, [(4, 5, STOP), (4, 5)])
    log_probs = reward.score(["a b c"], ["b c"])[0].advantages
    assert_close(total.taken, log_probs + log_probs[:2])


@pytest.mark.parametrize("column", ["reference_completion", "reference"])
@pytest.mark.parametrize("words", [WORDS, WORDS[::-1]], ids=["same vocabulary", "another"])
def test_a_template_finds_the_reference_by_either_name(column, words):
    reward = induced(tokenizer=word_tokenizer(words), template=f"{{{column}}} {{prompt}}")
    expected = induced(tokenizer=word_tokenizer(words))(["d e a b c"], ["b c"])
    assert_close(signals_of(reward, None, PAIRS[:1], [(4, 5, STOP)])[1][0].scores, expected)
    assert_close(reward(["a b c"], ["b c"], reference=["d e"]), expected)


@pytest.mark.parametrize("setting", ["template", "system_prompt"])
def test_a_template_that_names_the_completion_is_refused(setting):
    with pytest.raises(ValueError, match=r"\{reference\}.*JudgeReward"):
        induced(**{setting: "Is {completion!s} good?"})


def test_a_row_that_a_dense_reward_does_not_judge_scores_none():
    class OnlyLong(PatternReward):
        def score(self, prompts, completions, **columns):
            rows = super().score(prompts, completions)
            return [row if len(text) > 1 else None for row, text in zip(rows, completions, strict=True)]

    call = {"prompts": ["a", "a"], "completions": ["b", "b b"]}
    assert OnlyLong("b")(**call) == [None, -2]
    assert call_dense("long", OnlyLong("b"), [call])[0] is None


@pytest.mark.parametrize(
    "refuse",
    [
        lambda **call: induced(template="{gold}")(**call),
        lambda **call: ReferenceReward(column="gold")(**call),
        lambda **call: call_dense("rule", PatternReward("d", math.inf), [call]),
    ],
)
def test_a_refused_row_is_named(refuse):
    with pytest.raises(ValueError, match=r"row 2 of the 2 .* 'b c'"):
        refuse(prompts=["a", "b c"], completions=["e", "d"], gold=["e", None])


def test_a_contrast_drops_every_turn_and_a_format_1_one_scores_as_it_did(tmp_path):
    reward, system = induced(tokenizer=word_tokenizer(chat=True)), {"role": "system", "content": "i"}
    turns = [{"role": role, "content": text} for role, text in (("user", "a"), ("assistant", "b"), ("user", "c"))]
    nothing = {"role": "user", "content": ""}
    whole, bare, last_emptied = reward([[system, *turns], [system, nothing], [system, *turns[:2], nothing]], ["d"] * 3)
    ContrastReward(reward).save_pretrained(tmp_path)
    assert_close(load_reward(tmp_path)([[system, *turns]], ["d"]), [whole - bare / 2])
    record = json.loads((tmp_path / "reward.json").read_text()) | {"format_version": 1, "settings": {"weight": 0.5}}
    (tmp_path / "reward.json").write_text(json.dumps(record))
    load_reward(tmp_path).save_pretrained(tmp_path / "again")
    assert_close(load_reward(tmp_path / "again")([[system, *turns]], ["d"]), [whole - last_emptied / 2])


def test_a_view_is_any_function_of_the_row():
    reward = induced(view=lambda row: f"{row['hint']} {row['prompt']}")
    assert_close(reward(["a"], ["b"], hint=["g"]), induced()(["g a"], ["b"]))


def test_a_mixture_asks_every_kind_of_reward():
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config).eval()

    async def sometimes(reference, **_):
        return [3.0 if text == "d e" else None for text in reference]

    first, second = induced(), induced(1)
    rewards = [AverageReward([first, second]), PatternReward("c"), classifier, sometimes]
    rows = [{"prompt": "a ", "completion": "d e"}, {"prompt": "a b ", "completion": "f"}]
    scores, (*averaged, pattern, classified, _) = signals_of(rewards, [2, 3, 5, 7], rows, [(4, 5, STOP), (4, STOP)])
    for signals, reward in zip(averaged, (first, second), strict=True):
        assert_close(signals.taken[:3], reward.score(["a"], ["b c"])[0].advantages)
    assert_close(scores["average"], (averaged[0].scores + averaged[1].scores) / 2)
    assert pattern.sampled.tolist() == [0, -1, 0, 0, 0]
    assert_close(classified.scalars[0], classifier(torch.tensor([[3, 4, 5]])).logits[0, 0])
    assert scores["sometimes"][0] == 3 and math.isnan(scores["sometimes"][1])


def test_scale_and_clip_apply_to_each_reward_before_its_weight():
    rewards = [PatternReward("c", 8.0), PatternReward("b", -1.0), lambda prompts, **_: [-6.0]]
    _, (c, b, scalar) = signals_of(rewards, [3, 5, 7], PAIRS[:1], [(4, 5, STOP)], scale=0.5, clip=2.0)
    assert (c.sampled.tolist(), b.sampled.tolist(), scalar.scalars.tolist()) == ([0, 2, 0], [-0.5, 0, 0], [-2])


def test_a_steps_alternatives_are_its_own_and_a_token_that_the_reward_lacks_is_its_worst():
    _, [total] = signals_of(induced(), None, PAIRS[:2], [(4, 5, STOP), (6, STOP)])
    table = total.select(slice(1, 2), [3, 2]).alternatives(torch.arange(2), torch.zeros(2, 18))
    logits = plain_logits(tiny_model(), (4,), (6, STOP))
    assert_close(table, torch.cat([logits, logits.amin(-1, True).expand(-1, 2)], -1) - logits.amax(-1, True))


def test_the_thesis_preset_reads_equation_3_12_across_vocabularies():
    reward = induced(tokenizer=word_tokenizer(WORDS[::-1]))
    _, [total] = signals_of(reward, None, PAIRS[:1], [(4, 5, STOP)], exact=False, raw=True)
    assert_close(total.sampled, reward.score(["a b c"], ["b c"])[0].rewards)


def test_a_pattern_that_backtracks_without_end_cannot_hang(monkeypatch):
    monkeypatch.setattr("trl_induced_reward.rewards.rules._MATCH_SECONDS", 0.05)
    assert PatternReward("(a+)+$", regex=True)(["x"] * 2, ["a" * 40 + "!", "b aa"]) == [0, -1]
    with pytest.raises(ValueError, match="took over"):
        PatternReward("(a|aa)+$", regex=True)(["x"], ["a" * 80 + "!"])


def test_a_language_models_name_is_not_taken_for_a_classifier(tmp_path):
    name = saved(tiny_model(), tmp_path / "causal")
    for build in (lambda: synced(tmp_path, reward=name), lambda: DenseGRPOTrainer(name, name)):
        with pytest.raises(ValueError, match="pass InducedRewardModel"):
            build()


@pytest.mark.slow
def test_the_rewards_and_the_judging_commands_need_no_trl():
    names = "InducedRewardModel, RatioReward, ServedRewardModel, load_reward"
    code = f"import sys; sys.modules['trl'] = None; from trl_induced_reward import {names}"
    subprocess.run([sys.executable, "-c", f"{code}; import trl_induced_reward.pipeline.judge"], check=True)
