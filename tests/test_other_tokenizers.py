"""A teacher whose vocabulary is not the policy's."""

import copy
import random
from itertools import product

import pytest
import torch
from tiny import (
    ONE_SGD_STEP,
    STOP,
    WORDS,
    assert_close,
    byte_tokenizer,
    fix_samples,
    normalising_tokenizer,
    piece_tokenizer,
    plain_log_probs,
    settings,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)

from trl_induced_reward import InducedRewardModel, Rollout, SelfTrainingConfig, SelfTrainingTrainer, Signals
from trl_induced_reward.compute.inference import generate
from trl_induced_reward.protocols import Decoding, Tokens
from trl_induced_reward.rewards.scoring import Scoring

SAMPLES = [(4, 5, STOP), (6, STOP), (7, 7, 8, 9, 4, 5), (STOP,)]
CPU = torch.device("cpu")


def one_step(folder, teacher, tokenizer, **options):
    policy, reward = tiny_model("phi"), InducedRewardModel(teacher, tokenizer, "logsumexp")
    trainer = synced(folder, copy.deepcopy(policy), reward, [{"prompt": "a b"}], **ONE_SGD_STEP, **options)
    fix_samples(trainer, policy, SAMPLES)
    return step_taken(trainer)


@pytest.mark.parametrize("difference", ["a pad token", "padding rows", "other ids"])
def test_a_teacher_that_differs_only_in_its_vocabulary_teaches_the_same(difference, tmp_path):
    teacher, tokenizer = tiny_model("phi", seed=1), word_tokenizer()
    teacher.lm_head.bias.data[[0, 2]] = -50
    other = copy.deepcopy(teacher)
    if difference == "other ids":
        tokenizer, order = word_tokenizer(WORDS[::-1]), [0, 1, 2, *range(15, 2, -1)]
        for weight in (*other.lm_head.parameters(), other.get_input_embeddings().weight):
            weight.data = weight.data[order]
    else:
        tokenizer.add_special_tokens({"pad_token": "[PAD]"} if difference == "a pad token" else {})
        other.resize_token_embeddings(24, mean_resizing=False)
        other.lm_head.bias.data[16:] = -50
    # Across tokenizers, log-probabilities of −50 are raised to a floor, which only the reverse KL notices.
    options = {"divergence": "forward_kl"} if difference == "other ids" else {}
    expected = one_step(tmp_path, teacher, word_tokenizer(), **options)
    assert_close(one_step(tmp_path, other, tokenizer, **options), expected)


def targets(teacher, teachers, policys, drawn, prompt="x"):
    """The teacher's probabilities at the states of one sample, for a uniform policy."""
    encoder = wrap(tiny_model(vocab_size=len(policys)), policys).encoder
    scorer = InducedRewardModel(teacher, teachers, "logsumexp").as_scorer("t", Scoring(encoder, CPU, CPU, exact=True))
    ids, uniform = tuple(drawn), torch.zeros(len(drawn), len(policys)).log_softmax(-1)
    rollout = Rollout({"prompt": prompt}, Tokens((), ids), uniform[:, 0], encoder.decode(ids), ids[-1] != STOP, None)
    return scorer.signals([rollout]).alternatives(torch.arange(len(ids)), uniform).exp()


def teacher_of(tokenizer):
    """And its probability of a token after others."""
    model = tiny_model("phi", vocab_size=len(tokenizer), initializer_range=0.1)
    model.lm_head.bias.data[0] = -50

    def p(*tokens):
        return plain_log_probs(model, tokenizer("x").input_ids, tokenizer.convert_tokens_to_ids(list(tokens)))[-1].exp()

    return model, p


def test_a_teachers_long_tokens_are_spelled_out_step_by_step():
    coarse, fine = piece_tokenizer(["x", "1", "2", "12", "11"]), piece_tokenizer(["x", "1", "2"])
    teacher, p = teacher_of(coarse)
    first, second, _ = targets(teacher, coarse, fine, [3, 4, STOP])
    assert_close(first[1:], [p("</s>"), p("x"), p("1") + p("12") + p("11"), p("2")])
    unknown = p("1") / 5  # the teacher never read what follows a lone 1, so the policy's own distribution stands
    assert_close(second * first[3], [unknown, unknown, unknown, unknown + p("11"), unknown + p("12")])
    _, second = targets(teacher, coarse, fine, [3, STOP])
    assert_close(second[[STOP, 4]] * first[3], [p("1") * p("1", "</s>"), p("1") * p("1", "2") + p("12")])


def test_a_policys_long_tokens_get_the_probability_of_their_pieces():
    fine, coarse = piece_tokenizer(["x", "1", "2"]), piece_tokenizer(["x", "1", "2", "12", "11"])
    teacher, p = teacher_of(fine)
    first, _ = targets(teacher, fine, coarse, [5, STOP])
    assert_close(first[4:], [p("2"), p("1") * p("1", "2"), p("1") * p("1", "1")])


def test_a_token_that_begins_a_teachers_word_still_shares_in_the_pieces_that_spell_it():
    teachers, policys = piece_tokenizer(["x", "1", "2", "123"]), piece_tokenizer(["x", "1", "2", "3", "12"])
    teacher, p = teacher_of(teachers)
    [first] = targets(teacher, teachers, policys, [STOP])
    assert_close(first[[3, 6]], [p("1") / 2, p("1") / 2 + p("123")])


def test_tokens_that_cross_share_their_chunks_probability():
    teachers, policys = piece_tokenizer(["x", "1", "2", "3", "23"]), piece_tokenizer(["x", "1", "2", "3", "12"])
    teacher, p = teacher_of(teachers)
    first, second, _ = targets(teacher, teachers, policys, [6, 5, STOP])
    assert_close((first[6] * second[5]).log(), (p("1") * p("1", "23")).log())


@pytest.mark.parametrize("seed", range(8))
def test_if_the_policy_can_spell_every_teacher_token_any_sample_gives_distributions(kind, seed):
    rng, longer = random.Random(seed), ["".join(each) for size in (2, 3) for each in product("123", repeat=size)]
    teachers, policys = (piece_tokenizer(["x", *"123", *rng.sample(longer, 8)]) for _ in range(2))
    drawn = rng.choices(range(2, len(policys)), k=20) + [STOP] * (seed % 2)
    table = targets(tiny_model(kind, vocab_size=len(teachers)), teachers, policys, drawn)
    assert_close(table.sum(-1), torch.ones(len(drawn)))


def test_only_the_probability_of_tokens_that_the_policy_cannot_spell_is_left_out():
    teachers, policys = piece_tokenizer(["x", "1", "2", "y", "y1"]), piece_tokenizer(["x", "1", "2", "12"])
    teacher, p = teacher_of(teachers)
    table = targets(teacher, teachers, policys, [4, 2, STOP])
    assert_close(table.sum(-1), [1 - p(*before, "y") - p(*before, "y1") for before in ("", "2", "2x")])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("reverse", [False, True])
def test_tokenizers_that_lose_text_leave_every_token_a_finite_reward(kind, reverse, seed):
    teachers, policys = (byte_tokenizer(), normalising_tokenizer())[:: -1 if reverse else 1]
    drawn = torch.randint(2, len(policys), (20,), generator=torch.Generator().manual_seed(seed)).tolist()
    table = targets(tiny_model(kind, vocab_size=len(teachers)), teachers, policys, [0, *drawn] + [STOP] * (seed % 2))
    assert table.log().isfinite().all() and (table.sum(-1) < 1.001).all()


def test_a_few_log_probabilities_leave_the_rest_to_the_policy():
    policy, ids = torch.tensor([[0.1, 0.2, 0.3, 0.4]]).log(), torch.tensor([[1, 3, 1]])
    signals = Signals.from_log_probs(ids, torch.tensor([[0.5, 0.1, 0.5]]).log())
    assert_close(signals.alternatives(torch.tensor([0]), policy).exp(), [[0.1, 0.5, 0.3, 0.1]])
    assert_close(signals.taken.exp(), [0.5])


def test_self_training_takes_its_labels_from_another_vocabulary_as_text(tmp_path):
    labeler, tokenizer = tiny_model("phi", seed=1), word_tokenizer(WORDS[::-1])
    labeler.lm_head.bias.data[:3] = -50
    labeler.save_pretrained(tmp_path / "labeler"), tokenizer.save_pretrained(tmp_path / "labeler")
    config = SelfTrainingConfig(**settings(tmp_path, max_steps=30, labeler_name_or_path=str(tmp_path / "labeler")))
    trainer = SelfTrainingTrainer(tiny_model(), config, [{"prompt": "a b"}], None, word_tokenizer())
    trainer.train()
    [theirs], [ours] = (
        generate(m, [{"prompt": "a b"}], Decoding(6)) for m in (wrap(labeler, tokenizer), wrap(trainer.model))
    )
    assert word_tokenizer().decode(ours) == tokenizer.decode(theirs) and ours != theirs
