"""Start tokens, special tokens, boundaries and spans, and the models whose loading or forward pass is unusual."""

import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from tiny import (
    PAIRS,
    STOP,
    assert_close,
    byte_tokenizer,
    normalising_tokenizer,
    plain_log_probs,
    settings,
    synced,
    tiny_model,
    word_tokenizer,
)
from tokenizers import processors
from transformers import AutoTokenizer

from trl_induced_reward import InducedRewardModel, TeacherForcingConfig, TeacherForcingTrainer
from trl_induced_reward.text.encoding import Encoder
from trl_induced_reward.text.spans import moved_spans


def encoder_of(tokenizer, kind="llama", **options):
    return Encoder(tiny_model(kind, vocab_size=len(tokenizer)), tokenizer, **options)


@pytest.mark.parametrize("prompt", ["the cat", "<s>the cat", "the cat sat on the mat " * 9, "<s>" + "a dog " * 30])
def test_there_is_one_start_token(prompt):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    start = tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", start)]
    )
    text = tokenizer(prompt.removeprefix("<s>"), add_special_tokens=False).input_ids
    assert encoder_of(tokenizer, max_length=12).prompt({"prompt": prompt}, 2) == (start, *text[-9:])


def test_a_users_special_tokens_stay_whole_beside_a_typed_stop_token():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<answer>"]})
    text = "<answer>the </s> cat<answer>"
    (_, ids), spans = encoder_of(tokenizer).located_pair({"prompt": "a"}, text)
    assert tokenizer.decode(ids[:-1]) == "".join(text[a:b] for a, b in spans) == text
    assert (ids.count(tokenizer.convert_tokens_to_ids("<answer>")), ids.count(STOP)) == (2, 1)


def test_a_reward_reads_a_users_special_tokens_from_either_kind_of_trainer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<answer>"]})
    ids = [*tokenizer("<answer>the<pad> cat").input_ids, STOP]
    assert encoder_of(tokenizer).decode(ids) == "<answer>the cat"
    reward = InducedRewardModel(tiny_model(vocab_size=len(tokenizer)), tokenizer)
    rows = reward.score(["a"] * 2, ["<answer>the cat", "the cat"], completion_ids=[ids] * 2)
    assert [row.token_ids for row in rows] == [ids] * 2


@pytest.mark.hub
def test_t5_reads_a_typed_stop_token_as_text_and_warns_of_unknown_characters(caplog):
    tokenizer = AutoTokenizer.from_pretrained("google-t5/t5-small")
    encoder = encoder_of(tokenizer, "t5")
    ids = encoder.pair({"prompt": "a"}, "End with </s> and go on <extra_id_0>.").completion
    assert ids.count(STOP) == 1 and "s> and go on<extra_id_0>" in tokenizer.decode(ids).replace(" <", "<")
    assert not caplog.text
    encoder.pair({"prompt": "a"}, "猫が好きです")
    assert "does not know" in caplog.text


@pytest.mark.parametrize("make", [byte_tokenizer, normalising_tokenizer])
def test_prompt_and_completion_spell_the_text_wherever_it_is_divided(make):
    tokenizer, text = make(), "the cat sat on a mat"
    encoder = encoder_of(tokenizer)
    for place in range(1, len(text)):
        prompt, completion = encoder.pair({"prompt": text[:place]}, text[place:])
        assert tokenizer.decode(prompt + completion[:-1]) == text


@pytest.mark.parametrize("seed", range(5))
def test_the_spans_of_sampled_ids_are_the_tokenizers_own(seed):
    tokenizer, draw = byte_tokenizer(), random.Random(seed)
    text = "".join(draw.choices(["the", " cat", "é", "猫", "🙂", " ", "\n"], k=60))
    encoded = tokenizer(text, return_offsets_mapping=True)
    assert encoder_of(tokenizer).spans(encoded.input_ids, text) == encoded.offset_mapping


def test_spans_find_their_way_back_after_each_normalised_stretch():
    source, target = "a fine dog, " * 200, "A ﬁne  dog,\n" * 200
    spans = [(start + 7, start + 10) for start in range(0, len(source), 12)]
    assert {target[a:b] for a, b in moved_spans(spans, source, target)} == {"dog"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]}, "type 'image'"),
        ({"prompt": "a", "images": [Image.new("L", (1, 1))]}, "holds images"),
        ({"prompt": "a", "completion": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]}, "tool call"),
        ({"prompt": [{"role": "user", "content": "a"}], "chat_template_kwargs": "{no"}, "must be like"),
    ],
)
def test_what_cannot_be_read_is_refused_before_training(row, message, tmp_path):
    rows, config = [*PAIRS, {"completion": "b", **row}], TeacherForcingConfig(**settings(tmp_path))
    with pytest.raises(ValueError, match=message):
        TeacherForcingTrainer(tiny_model(), config, rows, None, word_tokenizer(chat=True))


@pytest.mark.parametrize(
    "adapter", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [16]}, {}]
)
def test_an_adapter_with_added_tokens_loads_by_its_folder(adapter, tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    model, tokenizer = type(tiny_model()).from_pretrained(tmp_path / "base"), word_tokenizer()
    tokenizer.add_tokens(["<tag>"])
    model.resize_token_embeddings(24, mean_resizing=False)
    config, rows = TeacherForcingConfig(**settings(tmp_path / "run")), [{"prompt": "a", "completion": "<tag>"}]
    trainer = TeacherForcingTrainer(model, config, rows, None, tokenizer, LoraConfig(**adapter))
    trainer.train()
    trainer.save_model()
    [scored] = InducedRewardModel.from_pretrained(tmp_path / "run", value="logsumexp").score(["a"], ["<tag>"])
    with torch.no_grad():
        assert_close(scored.advantages, plain_log_probs(trainer.model.eval(), [3], [16, STOP]))


def test_a_shuffled_stream_comes_in_each_epochs_own_order(tmp_path):
    def stream():
        return Dataset.from_list(PAIRS).to_iterable_dataset().shuffle(seed=0, buffer_size=8)

    seen, expected, reference = [], [], stream()
    synced(
        tmp_path,
        None,
        lambda prompts, **_: seen.extend(prompts[::2]) or [0] * 4,
        stream(),
        max_steps=8,
        num_generations=2,
    ).train()
    for epoch in range(2):
        reference.set_epoch(epoch)
        expected += [row["prompt"] for row in reference]
    assert seen == expected and seen[:8] != seen[8:]
