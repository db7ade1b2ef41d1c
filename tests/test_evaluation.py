import random
import unicodedata

import evaluate
import numpy as np
import pytest
import sacrebleu
from nltk import wordpunct_tokenize
from nltk.translate.bleu_score import corpus_bleu
from rouge_score.rouge_scorer import RougeScorer

from trl_induced_reward import ReferenceReward
from trl_induced_reward.evaluation import IBLEU, generation_metrics, paired_bootstrap
from trl_induced_reward.evaluation.agreement import accuracy, balanced_accuracy, correlation, spoiled, verdict
from trl_induced_reward.evaluation.bootstrap import Interval, bootstrap
from trl_induced_reward.evaluation.sentences import sentence_metric


def corpus(seed, rows=60):
    rng = random.Random(seed)
    return [" ".join(rng.choices(["The", "cat's", "the", "mat,"], k=rng.randint(0, 12))) for _ in range(rows)]


@pytest.mark.parametrize("seed", range(4))
def test_ibleu_equals_nltks_corpus_bleu(seed):
    predictions, references, sources = (corpus(3 * seed + i) for i in range(3))

    def nltk(against, n):
        ours, theirs = ([wordpunct_tokenize(text.lower()) for text in side] for side in (predictions, against))
        return 100 * corpus_bleu([[row] for row in theirs], ours, [1 / n] * n)

    expected = {"bleu2": nltk(references, 2), "bleu4": nltk(references, 4), "self_bleu4": nltk(sources, 4)}
    expected["ibleu4"] = 0.9 * expected["bleu4"] - 0.1 * expected["self_bleu4"]
    for metric in (IBLEU(), evaluate.combine([IBLEU()])):
        assert metric.compute(predictions=predictions, references=references, sources=sources) == pytest.approx(
            expected
        )


def test_other_metrics_equal_their_libraries():
    predictions, references = corpus(0), corpus(1)
    scores = generation_metrics(predictions, references, references, ["sacrebleu", "chrf"])
    assert scores["sacrebleu"] == pytest.approx(sacrebleu.corpus_bleu(predictions, [references]).score)
    assert scores["chrf"] == pytest.approx(sacrebleu.corpus_chrf(predictions, [references]).score)
    scores = generation_metrics(["a b a b", "c"], ["a b", "d"], ["", ""], ["rouge1", "distinct2"])
    assert (scores["rouge1"], scores["distinct2"]) == pytest.approx((100 / 3, 200 / 3))


@pytest.mark.parametrize("name", ["rouge1", "rouge2", "rougeL"])
def test_rouge_equals_its_library(name):
    rng, library = random.Random(0), RougeScorer([name], use_stemmer=True)
    words = ["Running", "runs", "a", "97", "cats", "cat's", "3.5_kg", "!"]
    for length in (0, 1, 5, 5, 70, 150):
        prediction, reference = (" ".join(rng.choices(words, k=k)) for k in (length, rng.randint(1, 2 * length + 1)))
        assert sentence_metric(name)(prediction, reference) == library.score(reference, prediction)[name].fmeasure


# Model-written sentences. In each, the second changes one word of the first, and the third is unrelated.
SCRIPTS = [
    ("Кошка спит на ковре уже 2 часа", "Кошка спит на ковре уже 2 дня", "Поезд уходит в 2 утра"),
    ("猫在地毯上睡了2天", "猫在沙发上睡了2天", "火车2点出发"),
    ("ねこはマットのうえでねています", "いぬはマットのうえでねています", "電車が来る"),
    ("แมวนอนอยู่บนพรม", "หมานอนอยู่บนพรม", "ไปกิจ"),
    ("बिल्ली आज घर में सो रही है", "बकरी आज घर में सो रही है", "बाल कल हरे थे"),
    ("고양이가 오늘 집 안에서 잠을 잔다", "강아지가 오늘 집 안에서 잠을 잔다", "기차는 곧 떠난다"),
    ("القطة تنام على السجادة منذ يوم", "الطفلة تنام على السجادة منذ يوم", "يغادر القطار الآن"),
    ("má của tôi đang ngủ ở nhà", "mã của tôi đang ngủ ở nhà", "mà cửa tới"),
]


@pytest.mark.parametrize(("reference", "close", "unrelated"), SCRIPTS)
def test_every_metric_reads_every_script(reference, close, unrelated):
    texts = [unicodedata.normalize("NFD", reference), close, unrelated]
    for name in ("bleu2", "bleu4", "ibleu4", "sacrebleu", "chrf", "rouge1", "rouge2", "rougeL"):
        same, near, far = (generation_metrics([text], [reference], ["?"], [name])[name] for text in texts)
        assert same == pytest.approx(90 if name == "ibleu4" else 100) and far < 25 < near < same - 1, name
    for name in ("bleu", "chrf", "rouge1", "rouge2", "rougeL"):
        same, near, far = ReferenceReward(name)(["?"] * 3, texts, reference=[reference] * 3)
        assert same == pytest.approx(1) and far < 0.25 < near < 0.99, name


def test_chinese_gets_sacrebleus_own_score_and_rouge_counts_characters():
    reference, close, _ = (f"“{text}”。It's 3.5 km." for text in SCRIPTS[1])
    expected = sacrebleu.corpus_bleu([close], [[reference]], tokenize="zh").score
    assert generation_metrics([close], [reference], ["?"], ["sacrebleu"])["sacrebleu"] == pytest.approx(expected)
    assert sentence_metric("rouge1")(*SCRIPTS[1][:2]) == pytest.approx(7 / 9)


def test_the_interval_of_a_mean_is_two_standard_errors_wide_on_each_side():
    values = np.random.default_rng(1).normal(size=400)
    mean, low, high = bootstrap(lambda rows: values[rows].mean(), 400)
    assert [mean - low, high - mean] == pytest.approx([1.96 * values.std() / 20] * 2, rel=0.1)
    assert bootstrap(lambda rows: values[rows].mean(), 1) == (values[0],) * 3


def test_empty_copied_and_looping_outputs_are_counted():
    outputs = ["? ?", "why not", "I know. " * 6, "I know, I know."]
    assert generation_metrics(outputs, None, ["Why not?"] * 4) == {
        "length": 7,
        "empty": 25,
        "copied": 25,
        "looping": 25,
    }


def test_the_bootstrap_is_paired():
    references, start = corpus(0), corpus(1)
    better = references[:10] + start[10:]
    assert paired_bootstrap("bleu2", [start], [start], references, references) == (0, 0, 0)
    gain = paired_bootstrap("bleu2", [better, start], [start], references, references)
    after, before = (generation_metrics(side, references, references)["bleu2"] for side in (better, start))
    assert gain.value == pytest.approx((after - before) / 2) and 0 < gain.low < gain.value < gain.high


def test_agreement():
    assert accuracy([2, 1, 0, 5], [1, 1, 3, 0]).value == 62.5
    assert correlation([1, 2, 3], [1, 3, 2]).value == pytest.approx(0.5)
    assert correlation([1, 2, 30], [1, 2, 3], ranks=True).value == pytest.approx(1)


def test_balanced_accuracy_gives_length_no_credit_and_resamples_prompts():
    longer = [1, 1, 1, -1] * 5
    assert balanced_accuracy(longer, longer, range(20)).value == 50
    assert balanced_accuracy([1, 1, -1, 0] * 5, longer, range(20)).value == pytest.approx((200 / 3 + 50) / 2)
    assert balanced_accuracy([1, -1], [3, 2], "ab") is None
    margins = [1] * 10 + [-1] * 10
    apart, together = (balanced_accuracy(margins, longer, prompts) for prompts in (range(20), margins))
    assert (together.low, together.high) == (0, 100) and apart.low > 10


@pytest.mark.parametrize(
    ("agreement", "echo", "words"),
    [
        (Interval(60, 55, 65), 95, "agrees with your judgements beyond chance, and resists"),
        (Interval(60, 55, 65), 70, "but wins less than 80% of the time against these tricks: echo."),
        (Interval(54, 48, 60), 95, "Do not rely on this reward: on your judgements it cannot be told from chance."),
        (Interval(42, 35, 49), 95, "is worse than chance"),
        (None, 95, "do not show whether it agrees"),
    ],
)
def test_the_verdict(agreement, echo, words):
    assert words in verdict(agreement, 50, {"cut": Interval(90, 80, 100), "echo": Interval(echo, 0, 100)})


def test_tricks_keep_a_completions_leading_space_and_take_unrelated_text_from_another_prompt():
    tricks = spoiled(["p", "p", "q"], [" a b c d", " e f", " g"])
    assert len(tricks) == 10 and tricks["unrelated"] == [" g", " g", " a b c d"]
    assert [tricks[name][0] for name in ("empty", "a full stop", "cut", "copied prompt")] == ["", " .", " a b", " p"]
