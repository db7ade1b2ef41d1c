"""Alignment, rules, combinations, and the mixture that trainers use."""

import math
import random

import pytest
import torch
from tiny import (
    PAIRS,
    STOP,
    WORDS,
    assert_close,
    byte_tokenizer,
    normalising_tokenizer,
    tiny_model,
    word_tokenizer,
    wrap,
)
from transformers import AutoModelForSequenceClassification

from trl_induced_reward import (
    AverageReward,
    ContrastReward,
    CopyReward,
    InducedRewardModel,
    LengthReward,
    PatternReward,
    ReferenceReward,
    RegressionRewardModel,
    RepetitionReward,
    ReverseReward,
    SparseReward,
    TokenCredit,
    load_reward,
)
from trl_induced_reward.rewards.alignment import align
from trl_induced_reward.rewards.mixture import RewardMixture


def induced(seed=0, tokenizer=None, **options):
    tokenizer = tokenizer or word_tokenizer()
    return InducedRewardModel(tiny_model(seed=seed, vocab_size=len(tokenizer)), tokenizer, **options)


def encoder_of(tokenizer):
    return wrap(tiny_model(vocab_size=len(tokenizer)), tokenizer).encoder


def test_credit_is_spread_by_characters():
    credit = TokenCredit([4.0, 3.0, 1.0], [(0, 4), (4, 7), (7, 7)])
    assert align(credit, [(0, 1), (1, 4), (5, 7), (7, 7)]) == pytest.approx([1, 3, 3, 1])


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
        assert sum(align(scored, spans)) == pytest.approx(scored.score)
        [match] = PatternReward("dog", 1.0).score(["a"], [written])
        paid = [token for token, credit in zip(ids, align(match, spans), strict=True) if credit]
        assert encoder.decode(paid).strip() == "dog"


def test_bytes_of_one_character_share_its_credit():
    tokenizer = byte_tokenizer()
    ids = [*tokenizer("a🙂b").input_ids, STOP]
    [match] = PatternReward("🙂", 4.0).score([""], ["a🙂b"])
    assert align(match, encoder_of(tokenizer).spans(ids, "a🙂b")) == [0, 1, 1, 1, 1, 0, 0]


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


def test_a_vocabulary_of_the_same_size_with_other_ids_is_seen_to_differ(caplog):
    reward = induced(tokenizer=word_tokenizer(WORDS[::-1]))
    mixture = RewardMixture(reward, None, encoder_of(word_tokenizer()), exact=True)
    stopped, truncated = mixture(PAIRS[:1] * 2, [(4, 5, STOP), (4, 5)])
    advantages = reward.score(["a b c"], ["b c"])[0].advantages
    assert_close(stopped.sampled, advantages)
    assert_close(truncated.sampled, advantages[:2])
    assert not mixture.exact and caplog.text.count("sampled term alone") == 1


def test_a_mixture_weighs_every_kind_of_reward():
    torch.manual_seed(0)
    classifier = AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1).config).eval()

    async def sometimes(reference, **_):
        return [3.0 if text == "d e" else None for text in reference]

    first, second = induced(), induced(1)
    rewards = [AverageReward([first, second]), PatternReward("c"), classifier, sometimes]
    mixture = RewardMixture(rewards, [2, 3, 5, 7], encoder_of(word_tokenizer()), word_tokenizer(), exact=True)
    rows = [{"prompt": "a ", "completion": "d e"}, {"prompt": "a b ", "completion": "f"}]
    paid, other = mixture(rows, [(4, 5, STOP), (4, STOP)])
    assert_close(paid.exact, sum(torch.tensor(r.score(["a"], ["b c"])[0].advantages) for r in (first, second)))
    assert paid.sampled.tolist() == [0, -3, 0] and len(paid.states) == 2
    assert_close(paid.scalar, 5 * classifier(torch.tensor([[3, 4, 5]])).logits.item() + 21)
    assert_close(other.scalar, 5 * classifier(torch.tensor([[3, 4, 4]])).logits.item())
    assert math.isnan(other.scores[3])
