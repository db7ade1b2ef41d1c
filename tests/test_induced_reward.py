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
    plain_logits,
    settings,
    tiny_model,
    word_tokenizer,
)
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from trl_induced_reward import InducedRewardModel, load_reward

PROMPTS, COMPLETIONS = ([row[name] for row in PAIRS] for name in ("prompt", "completion"))


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.hub
@pytest.mark.parametrize("name", ["google-t5/t5-small", "facebook/bart-base", "distilbert/distilgpt2"])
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
def test_by_default_a_good_short_answer_beats_an_empty_an_unrelated_and_a_looping_one():
    reward = InducedRewardModel.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    answers = {
        "What is the capital of Spain?": "Madrid.",
        "How many wheels does a bicycle have?": "A bicycle has two wheels.",
        "What do cows drink?": "Cows drink water.",
    }
    for question, answer in answers.items():
        bad = ["", "The train left the station early, and the passengers were glad.", f"{answer} " * 6]
        good, *others = reward([user(question)] * 4, [answer, *bad])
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
    templated = InducedRewardModel(model, tokenizer, template="{hint} {{x}}: {prompt}", system_prompt="be {hint}")
    expected = InducedRewardModel(model, tokenizer)(["be {prompt}\n{prompt} {x}: a {hint} {0}"], ["b"])
    assert templated(["a {hint} {0}"], ["b"], hint=["{prompt}"], unused=[1]) == expected
    with pytest.raises(ValueError, match="needs the column 'hint'"):
        templated(["a"], ["b"])


def test_messages_use_the_chat_template_or_are_joined_by_newlines(kind):
    model, reply = tiny_model(kind), [{"role": "assistant", "content": "c"}]
    chat = InducedRewardModel(model, word_tokenizer(chat=True), template="d {prompt}", system_prompt="e")
    text = InducedRewardModel(model, word_tokenizer())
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
