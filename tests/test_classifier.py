"""A classifier gets the input that it was trained on, and the right one of its outputs is the reward."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tiny import PROMPTS, STOP, assert_close, ids_of, saved, settings, tiny_model, word_tokenizer
from tokenizers import processors
from transformers import AutoModelForSequenceClassification, BertConfig
from trl import GRPOConfig, RewardConfig, RewardTrainer

from trl_induced_reward import DenseGRPOTrainer, load_reward
from trl_induced_reward.rewards.judges.classifier import ClassifierReward

START = 15
CALL = (["a b ", "c "], ["d e f", "g"])
TEXTS = ("a b d e f", "c g")


def bert(*labels, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=16, initializer_range=0.5, id2label=dict(enumerate(labels)), **sizes, **options)
    return AutoModelForSequenceClassification.from_config(config).eval()


def decoder(**options):
    return AutoModelForSequenceClassification.from_config(tiny_model(num_labels=1, **options).config).eval()


def framing_tokenizer():
    """As BERT's, it puts a token before and after a text."""
    tokenizer = word_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<end> $A </s>", "<end> $A </s> $B:1 </s>:1", [("<end>", START), ("</s>", STOP)]
    )
    return tokenizer


def outputs(model, rows):
    return torch.cat([model(input_ids=torch.tensor([ids])).logits for ids in rows])


def framed(model, texts=TEXTS):
    return outputs(model, [(START, *ids_of(text), STOP) for text in texts])


@pytest.mark.parametrize(
    ("labels", "label", "index"),
    [
        (("NEGATIVE", "POSITIVE"), None, 1),
        (("positive", "neutral", "negative"), None, 0),
        (("joy", "anger", "fear"), "anger", 1),
        (("LABEL_0", "LABEL_1"), 0, 0),
    ],
)
def test_the_reward_is_a_labels_log_odds_by_name_and_after_saving(labels, label, index, tmp_path):
    model = bert(*labels)
    reward = ClassifierReward(saved(model, tmp_path / "model", framing_tokenizer()), label=label)
    reward.save_pretrained(tmp_path / "reward")
    for each in (reward, load_reward(tmp_path / "reward")):
        assert_close(each(*CALL), framed(model).double().softmax(-1)[:, index].logit())


def test_labels_that_do_not_exclude_each_other_are_read_alone():
    model = bert("toxic", "polite", problem_type="multi_label_classification")
    assert_close(ClassifierReward(model, framing_tokenizer(), label="polite")(*CALL), framed(model)[:, 1])


@pytest.mark.parametrize("label", [None, "happy", 2])
def test_a_label_that_cannot_be_told_is_refused(label):
    with pytest.raises(ValueError, match="labels toxic, safe"):
        ClassifierReward(bert("toxic", "safe"), word_tokenizer(), label=label)


def test_a_cross_encoder_gets_two_segments():
    model, tokenizer = bert("score"), framing_tokenizer()
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    expected = [model(**tokenizer(*texts, return_tensors="pt")).logits.item() for texts in zip(*CALL, strict=True)]
    assert_close(ClassifierReward(model, tokenizer, pair=True)(*CALL), expected)


@pytest.mark.parametrize("pad", [None, 0, STOP])
def test_a_decoder_is_read_at_the_token_that_its_own_config_says(pad):
    model, tokenizer = decoder(pad_token_id=pad), word_tokenizer(pad=None, chat=True)
    prompts = [[{"role": "user", "content": text}] for text in ("a b c", "d")]
    rows = [(*ids_of(f"user {text}"), STOP, *ids_of("assistant e"), STOP) for text in ("a b c", "d")]
    expected = outputs(model, rows)[:, 0]
    assert_close(ClassifierReward(model, tokenizer)(prompts, ["e"] * 2), expected)
    assert (model.config.pad_token_id, tokenizer.pad_token) == (pad, None)


def test_a_long_prompt_is_cut_and_counted_and_a_long_completion_refused():
    model = bert("score", max_position_embeddings=5)
    reward = ClassifierReward(model, framing_tokenizer())
    assert_close(reward(["a b c d "], ["e f"]), framed(model, ["d e f"])[:, 0])
    assert reward.truncated_prompts == 1
    with pytest.raises(ValueError, match=r"does not fit.*row 1 of"):
        reward(["a "], ["b c d e"])


def test_an_adapter_brings_its_own_labels(tmp_path):
    base = saved(tiny_model(), tmp_path / "base")
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)).eval()
    reward = ClassifierReward(saved(model, tmp_path / "adapter"))
    reward.save_pretrained(tmp_path / "reward")
    for each in (reward, load_reward(tmp_path / "reward")):
        assert_close(each(*CALL), outputs(model, map(ids_of, TEXTS))[:, 0])


def test_a_model_of_trls_reward_trainer_reads_what_it_was_trained_on(tmp_path):
    pairs = Dataset.from_dict({"prompt": CALL[0], "chosen": CALL[1], "rejected": ["a", "a"]})
    options = {name: value for name, value in settings(tmp_path).items() if name != "max_completion_length"}
    trainer = RewardTrainer(decoder(), RewardConfig(**options), train_dataset=pairs, processing_class=word_tokenizer())
    trainer.save_model()
    rows = [next(ids for name, ids in row.items() if name.startswith("chosen_")) for row in trainer.train_dataset]
    expected = outputs(trainer.model.eval(), rows)[:, 0]
    for model in (trainer.model, str(tmp_path)):
        assert_close(ClassifierReward(model, word_tokenizer())(*CALL), expected)


def test_dense_grpo_reads_a_classifier_the_same_way(tmp_path):
    model, texts = bert("NEGATIVE", "POSITIVE"), []

    def witness(prompts, completions, **_):
        texts.extend(prompt + completion for prompt, completion in zip(prompts, completions, strict=True))
        return [0.0] * len(prompts)

    trainer = DenseGRPOTrainer(
        tiny_model(),
        [saved(model, tmp_path / "mood", framing_tokenizer()), witness],
        GRPOConfig(**settings(tmp_path, max_steps=1, num_generations=2)),
        Dataset.from_list([{"prompt": row["prompt"] + " "} for row in PROMPTS]),
        processing_class=word_tokenizer(),
    )
    trainer.train()
    expected = outputs(model, framing_tokenizer()(texts).input_ids).diff().mean()
    assert_close(trainer.state.log_history[0]["rewards/mood/mean"], expected)
