import pytest
import torch
from tiny import PAD, PAIRS, STOP, assert_close, ids_of, plain_logits, tiny_model, word_tokenizer, wrap

from trl_induced_reward.compute.sampling import sample
from trl_induced_reward.functional import truncate_distribution
from trl_induced_reward.protocols import Decoding

PROMPTS = [ids_of(row["prompt"]) for row in PAIRS]


@pytest.mark.parametrize("beams", [1, 3])
def test_decoding_equals_generate(kind, beams):
    model = tiny_model(kind)
    for prompt, drawn in zip(PROMPTS, sample(wrap(model), PROMPTS, Decoding(8, num_beams=beams)), strict=True):
        ids = torch.tensor([prompt])
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, num_beams=beams)[0]
        assert list(drawn.ids) == expected[1 if kind == "t5" else len(prompt) :].tolist()


@pytest.mark.parametrize("decoding", [Decoding(8, temperature=1.0), Decoding(8, num_beams=2)])
def test_the_checkpoints_generation_config_is_ignored(kind, decoding):
    model = tiny_model(kind)
    expected = [drawn.ids for drawn in sample(wrap(model), PROMPTS, decoding)]
    model.generation_config.update(do_sample=True, top_k=1, num_beams=4, no_repeat_ngram_size=1, min_new_tokens=7)
    assert [drawn.ids for drawn in sample(wrap(model), PROMPTS, decoding)] == expected


def test_log_probabilities_are_of_the_distribution_really_sampled(kind):
    model = tiny_model(kind)
    for prompt, (ids, log_probs) in zip(PROMPTS, sample(wrap(model), PROMPTS, Decoding(8, 1.7, 5, 0.9)), strict=True):
        expected = truncate_distribution(plain_logits(model, prompt, ids) / 1.7, 5, 0.9).log_softmax(-1)
        assert_close(log_probs, expected[range(len(ids)), list(ids)])


def test_a_row_is_the_same_alone_and_in_a_batch(kind):
    model, decoding = wrap(tiny_model(kind)), Decoding(12, temperature=1.0)
    prompts = [(7, 8, *prompt) for prompt in PROMPTS] * 2
    together = sample(model, prompts, decoding, range(100, 116))
    assert len({drawn.ids for drawn in together}) > 8
    for i, prompt in enumerate(prompts):
        [alone] = sample(model, [prompt], decoding, [100 + i])
        assert alone.ids == together[i].ids
        assert_close(alone.log_probs, together[i].log_probs)


def test_only_the_first_stop_token_ends_a_completion(kind):
    """With a stop token in the prompt, a second stop id, and a pad token that can be sampled."""
    model, second = tiny_model(kind), 15
    model.generation_config.eos_token_id = [STOP, second]
    samples = sample(wrap(model, word_tokenizer(pad="</s>")), [(3, STOP, 4)] * 200, Decoding(10, temperature=3.0))
    for ids, log_probs in samples:
        assert not {STOP, second} & set(ids[:-1])
        assert (ids[-1] in (STOP, second) or len(ids) == 10) and len(log_probs) == len(ids)
    assert {STOP, second} <= {ids[-1] for ids, _ in samples}
    assert any(PAD in ids[:-1] for ids, _ in samples)


def test_stop_bias_moves_the_length(kind):
    model = wrap(tiny_model(kind))
    assert {len(drawn.ids) for drawn in sample(model, PROMPTS, Decoding(5, stop_bias=100))} == {1}
    assert {len(drawn.ids) for drawn in sample(model, PROMPTS, Decoding(5, stop_bias=-100))} == {5}
