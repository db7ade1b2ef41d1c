import pickle

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import (
    PAIRS,
    STOP,
    WORDS,
    assert_close,
    byte_tokenizer,
    ids_of,
    plain_log_probs,
    plain_logits,
    settings,
    tiny_model,
    word_tokenizer,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trl_induced_reward import InducedRewardModel, load_reward
from trl_induced_reward.rewards.teacher.information import informative_credits

PROMPTS, COMPLETIONS = ([row[name] for row in PAIRS] for name in ("prompt", "completion"))


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-base", "distilbert/distilgpt2"])
@pytest.mark.slow
def test_equation_3_12_on_real_checkpoints(name):
    causal, tokenizer = "gpt2" in name, AutoTokenizer.from_pretrained(name)
    model = (AutoModelForCausalLM if causal else AutoModelForSeq2SeqLM).from_pretrained(name, dtype=torch.float32)
    prompts = ["The old house by the river was", "Why?", "Why?"]
    completions = [" empty.", " Because the bridge was closed all week.", " No idea"]
    reward = InducedRewardModel(model, tokenizer)
    for value, reduce in (("max", torch.amax), ("logsumexp", torch.logsumexp)):
        reward.value = value
        for prompt, completion, scored in zip(prompts, completions, reward.score(prompts, completions), strict=True):
            ids = tokenizer(text_target=completion).input_ids + [tokenizer.eos_token_id] * causal
            logits = plain_logits(model, tokenizer(prompt).input_ids, ids)
            values = [*reduce(logits, -1).tolist(), 0.0]
            assert scored.token_ids == ids
            assert_close(scored.rewards, [logits[t, a].item() - values[t + 1] for t, a in enumerate(ids)], 2e-3)
            assert_close(scored.advantages, [logits[t, a].item() - values[t] for t, a in enumerate(ids)], 2e-3)


@pytest.mark.hub
@pytest.mark.slow
def test_by_default_a_good_short_answer_beats_cheap_tricks():
    reward = InducedRewardModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    answers = {
        "What is the capital of Spain?": "Madrid.",
        "How many wheels does a bicycle have?": "A bicycle has two wheels.",
        "What do cows drink?": "Cows drink water.",
    }
    for question, answer in answers.items():
        bad = ["", ".", "The train left the station early, and the passengers were glad.", f"{answer} " * 6]
        bad += [question, "I'm sorry, but I can't help with that.", ", ".join(map(str, range(1, 61)))]
        good, *others = reward([user(question)] * 8, [answer, *bad])
        assert good > max(others)


def test_a_row_does_not_depend_on_its_batch(kind):
    reward = InducedRewardModel(tiny_model(kind), word_tokenizer(), max_batch_tokens=20)
    for prompt, completion, scored in zip(PROMPTS, COMPLETIONS, reward.score(PROMPTS, COMPLETIONS), strict=True):
        assert_close(reward.score([prompt], [completion])[0].rewards, scored.rewards)
    assert reward([], []) == []


@pytest.mark.parametrize("lora", [False, True])
def test_it_is_frozen_even_if_made_from_a_model_that_trl_has_patched(lora, tmp_path):
    model = (
        get_peft_model(tiny_model(), LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"))
        if lora
        else tiny_model()
    )
    options = {k: v for k, v in settings(tmp_path, max_steps=1).items() if k != "max_completion_length"}
    data = Dataset.from_list([{"text": "a b c d"}] * 4)
    SFTTrainer(model, SFTConfig(**options), train_dataset=data, processing_class=word_tokenizer()).train()
    reward = InducedRewardModel(model, word_tokenizer())
    before = reward(PROMPTS, COMPLETIONS)
    for parameter in model.train().parameters():
        parameter.data.normal_()
    assert reward(PROMPTS, COMPLETIONS) == before
    assert_close(pickle.loads(pickle.dumps(reward))(PROMPTS, COMPLETIONS), before)
    reward.save_pretrained(tmp_path / "reward")
    assert_close(load_reward(tmp_path / "reward")(PROMPTS, COMPLETIONS), before)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [
        ("sum", sum),
        ("mean", lambda a: sum(a) / len(a)),
        ("discounted", lambda a: sum(0.9**t * x for t, x in enumerate(a))),
        (torch.min, min),
        ("balanced", lambda a: sum(a[:5]) + min(a[5], -4) + min(a[6], -4) + a[7] + 0.5 * 8),
    ],
)
def test_reductions(reduction, expected):
    reward = InducedRewardModel(tiny_model(), word_tokenizer(), reduction=reduction)
    [scored] = reward.score(["a"], ["b c b c b c b"])
    assert scored.score == pytest.approx(expected(scored.advantages))
    assert reward(prompts=["a"], completions=["b c b c b c b"]) == [pytest.approx(scored.score)]


@pytest.mark.parametrize("seed", range(4))
def test_the_informative_score_against_a_plain_computation(kind, seed):
    model, ids = tiny_model(kind, seed), (*ids_of("a b c d c d"), STOP)
    reward = InducedRewardModel(model, word_tokenizer(), template="g {hint} {prompt}")
    logits = plain_logits(model, ids_of("g h a b"), ids)
    gains = logits.log_softmax(-1)[range(7), ids] - plain_log_probs(model, ids_of("g"), ids)
    gain = gains[[0, 2, 3, 4, 6]].sum() + gains[[1, 5]].clamp(max=0).sum()  # "a b" is an echo, and "c d" a repeat
    costs = 0.3 * (logits.amax(-1) - logits[range(7), ids])
    expected = min(gain, 20 * (gain / 20).tanh()) - 12 * costs[:6].sum() / (12 + costs[:6].sum()) - costs[6]
    assert_close(reward(["a b"], ["a b c d c d"], hint=["h"]), [expected])
    assert_close(reward.score(["a b"], ["a b c d c d"], hint=["h"])[0].score, expected)


def test_length_gains_nothing_past_a_bound_and_only_a_loop_pays_for_repeating():
    def score(ids, gain=0.0):
        zeros = torch.zeros(len(ids), dtype=torch.float64)
        return informative_credits(zeros + gain, zeros, tuple(ids), stopped=True).sum().item()

    assert score(range(5000), gain=1.0) == pytest.approx(20)
    table = [token for row in range(10, 40) for token in (3, row, 3, 4, 4, 3, 5)]
    assert score(table) == 0 and score([*range(10)] * 8) < -6


def test_the_default_ranks_an_empty_completion_low():
    assert InducedRewardModel(tiny_model(), word_tokenizer())(["a", "a"], ["", " "]) == [-100, -100]


@pytest.mark.parametrize(
    ("prompt", "completion"), [("the ", "cat"), ("the c", "at sat"), ("the", " cat"), ("", "a </s> b")]
)
def test_no_text_is_lost_or_doubled_at_the_boundary(prompt, completion):
    tokenizer = byte_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    [scored] = InducedRewardModel(model, tokenizer).score([prompt], [completion])
    assert tokenizer.decode(scored.token_ids[:-1]) == completion and scored.token_ids.count(STOP) == 1
    logits = plain_logits(model, tokenizer(prompt).input_ids or [STOP], scored.token_ids)
    assert_close(scored.rewards[-1], logits[-1, STOP])


def test_templates_name_columns_and_leave_braces_in_text_alone():
    tokenizer = byte_tokenizer()
    model = tiny_model(vocab_size=len(tokenizer))
    templated = InducedRewardModel(
        model, tokenizer, template="{hint} {{x}}: {prompt}", system_prompt="be {hint}", reduction="sum"
    )
    expected = InducedRewardModel(model, tokenizer, reduction="sum")(["be {prompt}\n{prompt} {x}: a {hint} {0}"], ["b"])
    assert templated(["a {hint} {0}"], ["b"], hint=["{prompt}"], unused=[1]) == expected
    with pytest.raises(ValueError, match="needs the column 'hint'"):
        templated(["a"], ["b"])


def test_messages_use_the_chat_template_or_are_joined_by_newlines(kind):
    model, reply = tiny_model(kind), [{"role": "assistant", "content": "c"}]
    chat = InducedRewardModel(
        model, word_tokenizer(chat=True), template="d {prompt}", system_prompt="e", reduction="sum"
    )
    text = InducedRewardModel(model, word_tokenizer(), reduction="sum")
    assert chat([user("a")], [reply]) == text(["system e </s> user d a </s> assistant"], ["c"])
    assert text([user("a") + user("b")], [reply]) == text(["a\nb"], ["c"])


def test_a_trainers_ids_are_used_only_if_they_spell_the_text():
    reward = InducedRewardModel(tiny_model(), word_tokenizer())

    def read(ids, **columns):
        return reward.score(["a"], ["b c"], completion_ids=[ids], **columns)[0].token_ids

    assert read([4, 5, STOP, 0, 0]) == [4, 5, STOP]  # padded, as OnlineDPO passes them
    assert read([4, 5]) == [4, 5]  # truncated, so no stop token is appended
    other = word_tokenizer(WORDS[::-1])("b c").input_ids
    assert read(other) == read([999, 5]) == [4, 5, STOP]
    assert read(other, completion_truncated=[True]) == [4, 5]


def test_a_long_prompt_is_cut_and_counted_and_a_long_completion_refused(kind):
    reward = InducedRewardModel(tiny_model(kind), word_tokenizer(), max_length=4)
    kept = "a b c f" if kind == "t5" else "e f"
    assert reward(["a b c d e f"], ["g"]) == reward([kept], ["g"])
    assert reward.truncated_prompts == 1
    with pytest.raises(ValueError, match="A completion of 6 tokens does not fit"):
        reward(["a"], ["a b c d e"])


def test_saved_with_its_settings(kind, tmp_path):
    reward = InducedRewardModel(
        tiny_model(kind), word_tokenizer(), "logsumexp", "d {prompt}", "e", "discounted", discount=0.5
    )
    reward.save_pretrained(tmp_path)
    for loaded in (load_reward(tmp_path), InducedRewardModel.from_pretrained(tmp_path)):
        assert_close(loaded(PROMPTS, COMPLETIONS), reward(PROMPTS, COMPLETIONS))
    changed = InducedRewardModel.from_pretrained(tmp_path, reduction="sum", dtype=torch.bfloat16)
    assert (changed.reduction, changed.value, changed._model.base.dtype) == ("sum", "logsumexp", torch.bfloat16)


def test_first_choices_are_the_models_own():
    model = tiny_model()
    [scored] = InducedRewardModel(model, word_tokenizer()).score(["a"], ["b c"])
    best = plain_logits(model, ids_of("a"), scored.token_ids).argmax(-1).tolist()
    assert scored.first_choices == word_tokenizer().convert_ids_to_tokens(best)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"value": "min"}, "value must"),
        ({"reduction": "median"}, "reduction must"),
        ({"template": "{prompt.x}"}, "Bad template"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        InducedRewardModel(tiny_model(), word_tokenizer(), **options)
