"""The commands that apply a reward to a file: score, filter, rerank, check and show."""

from pathlib import Path

import pytest
import torch
from command import read, refusal, run, write
from datasets import Dataset
from tiny import PAIRS, byte_tokenizer, saved, step_taken, tiny_model, word_tokenizer
from trl import DPOConfig, DPOTrainer

from trl_induced_reward import InducedRewardModel, RepetitionReward
from trl_induced_reward.pipeline import judge

pytestmark = pytest.mark.usefixtures("workplace")


def test_score_adds_the_rewards_and_keeps_the_users_columns():
    write("in.jsonl", [{**row, "score": 5, "hint": "g"} for row in PAIRS])
    run("score in.jsonl --model t5 -o out.jsonl --reduction mean --template", "{hint} {prompt}")
    reward = InducedRewardModel.from_pretrained("t5", reduction="mean")
    for row, given in zip(read("out.jsonl"), PAIRS, strict=True):
        [expected] = reward.score([f"g {given['prompt']}"], [given["completion"]])
        assert [row["score"], *row["rewards"]] == pytest.approx([expected.score, *expected.rewards], abs=1e-3)
        assert row["original_score"] == 5


def test_rerank_keeps_the_best_or_writes_pairs_that_dpo_reads():
    candidates = ["b c", "d d e", "f"]
    write("in.jsonl", [{"prompt": "a", "candidates": candidates[:2]}, PAIRS[1], {"prompt": "a", "completion": "f"}])
    scores = InducedRewardModel.from_pretrained("llama")([[{"role": "user", "content": "a"}]] * 3, candidates)
    worst, _, best = (candidate for _, candidate in sorted(zip(scores, candidates, strict=True)))
    run("rerank in.jsonl --model llama --chat -o best.jsonl")
    assert [row["completion"] for row in read("best.jsonl")] == [best, PAIRS[1]["completion"]]
    run("rerank in.jsonl --model llama --chat -o dpo.jsonl --pairs")
    [pair] = read("dpo.jsonl")
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == (best, worst)
    config = DPOConfig("dpo", max_steps=1, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    assert step_taken(DPOTrainer("llama", args=config, train_dataset=Dataset.from_list([pair]))).any()


def test_pairs_keep_the_other_columns_and_a_least_margin(caplog):
    RepetitionReward(n=1).save_pretrained("rule")
    sides = [("a", "b", "x"), ("a", "b b b", "y"), ("c", "d e f", "x"), ("c", "d d", "x")]
    write("in.jsonl", [{"prompt": p, "completion": c, "model": m, "topic": p.upper()} for p, c, m in sides])
    run("rerank in.jsonl --model rule -o all.csv --pairs")
    assert "shortest candidate was chosen for 1 of 2 prompts (50%)" in caplog.text
    run("rerank in.jsonl --model rule -o wide.jsonl --pairs --min_margin 1.5")
    texts, scores = {"prompt": "a", "chosen": "b", "rejected": "b b b"}, {"score_chosen": 0, "score_rejected": -2}
    assert read("wide.jsonl") == [texts | scores | {"model": "x", "model_rejected": "y", "topic": "A"}]
    assert "1 prompts gave no pair" in caplog.text


def test_filter_keeps_the_best_share_in_the_files_order():
    RepetitionReward(n=1).save_pretrained("rule")
    write("in.jsonl", [{"prompt": "a", "completion": "b " * n, "id": n} for n in (4, 2, 5, 1, 3)])
    run("filter in.jsonl --model rule -o kept.jsonl --keep 60%")
    assert [(row["id"], row["score"]) for row in read("kept.jsonl")] == [(2, -1), (1, 0), (3, -2)]


def test_check_measures_agreement_beside_length():
    RepetitionReward(n=1).save_pretrained("rule")
    write(
        "prefs.jsonl",
        [{"prompt": "a", "chosen": "b c", "rejected": "b b b"}] * 3
        + [{"prompt": "a", "chosen": "b b", "rejected": "c"}],
    )
    run("check prefs.jsonl --model rule -o prefs.json")
    agreement, spoiled = (
        {name: x["value"] for name, x in table.items()} for table in read("prefs.json")["figures"].values()
    )
    assert agreement == {"the reward": 75, "the longer one wins": 25} and (spoiled["looping"], spoiled["shuffled"]) == (
        100,
        50,
    )
    assert read("prefs.json")["balanced_accuracy"]["value"] == 50  # it is right only where the shorter one wins
    write(
        "prefs.jsonl", [{"prompt": str(i), "chosen": "b c" + " e f" * (i % 2), "rejected": "b b b"} for i in range(8)]
    )
    run("check prefs.jsonl --model rule -o both.json")
    assert read("both.json")["balanced_accuracy"]["low"] == 100 and "beyond chance, but" in read("both.json")["verdict"]
    write("scores.jsonl", [{"prompt": "a", "completion": "b " * n, "score": str(-n)} for n in range(1, 6)])
    run("check scores.jsonl --model rule -o scores.json")
    assert read("scores.json")["figures"]["Pearson correlation with the scores"]["the reward"][
        "value"
    ] == pytest.approx(1)


def test_show_keeps_markup_and_escape_codes_as_text(capsys, tmp_path):
    tokenizer, nasty = byte_tokenizer(), "<script>[red]\x1b[2J🙂"
    reward = InducedRewardModel(tiny_model(vocab_size=len(tokenizer)), tokenizer)
    reward.save_pretrained("bytes")
    run("show --model bytes --prompt", nasty, "--completion", nasty)
    terminal = capsys.readouterr().out
    assert "\x1b" not in terminal and r"<script>[red]\x1b[2J" in terminal and terminal.count("🙂") == 2
    run("show --model bytes -o page.html --prompt", nasty, "--completion", nasty)
    [scored] = reward.score([nasty], [nasty])
    for page in ((tmp_path / "page.html").read_text(), scored._repr_html_()):
        assert "<script" not in page and ">&lt;<" in page and f">{scored.advantages[0]:.1f}<" in page


@pytest.mark.parametrize("command", ["score", "rerank", "filter", "check", "show"])
def test_no_command_succeeds_with_scores_that_are_not_numbers(command, capsys):
    model = tiny_model()
    model.model.embed_tokens.weight.data[3 + 4] = torch.nan  # "e", first in the first row's completion
    saved(model, "broken")
    assert "pairs.jsonl, line 1: the score is nan" in refusal(f"{command} pairs.jsonl --model broken", capsys)


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv"])
def test_score_names_a_bad_row_keeps_the_finished_ones_and_goes_on(output, capsys, monkeypatch):
    rows, scored, results = PAIRS * 40, [], judge.FileJudge._results
    run("score pairs.jsonl --model t5 -o expected.jsonl")
    write("in.jsonl", [*rows[:300], {"prompt": "a", "completion": "b " * 5000}, *rows[301:]])
    message = refusal(f"score in.jsonl --model t5 -o {output}", capsys)
    partial = Path(f"{output}.partial.jsonl")
    assert "in.jsonl, line 301: A completion of" in message and partial.name in message
    assert len(read(partial.name)) == 300 and not Path(output).exists()

    partial.write_bytes(partial.read_bytes()[:-9])  # as a kill leaves it
    write("in.jsonl", rows)
    monkeypatch.setattr(
        judge.FileJudge, "_results", lambda self, rows, how: scored.extend(rows) or results(self, rows, how)
    )
    run(f"score in.jsonl --model t5 -o {output}")
    assert len(scored) == 21 and not partial.exists()
    run(f"score {output} --model t5 -o again.jsonl")
    expected = [row["score"] for row in read("expected.jsonl")] * 40
    assert [float(row["original_score"]) for row in read("again.jsonl")] == pytest.approx(expected, abs=1e-3)


def test_finished_rows_are_not_reused_under_another_model(capsys):
    write("in.jsonl", [*PAIRS, {"prompt": "a", "completion": "b " * 5000}])
    refusal("score in.jsonl --model t5 -o out.jsonl", capsys)
    tiny_model("t5", seed=5).save_pretrained("t5")
    write("in.jsonl", PAIRS)
    run("score in.jsonl --model t5 -o out.jsonl")
    assert read("out.jsonl")[0]["score"] == pytest.approx(InducedRewardModel("t5")(["a b c"], ["d e"])[0], abs=1e-3)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "reward.json"])
def test_a_truncated_file_is_named(file, capsys):
    InducedRewardModel("t5").save_pretrained("saved")
    Path("saved", file).write_bytes(Path("saved", file).read_bytes()[:-20])
    assert f"saved/{file} is cut short" in refusal("score pairs.jsonl --model saved", capsys)


def test_a_huge_text_is_not_tokenised(monkeypatch):
    reward, lengths = InducedRewardModel(tiny_model(), word_tokenizer()), []
    kind = type(reward.language_model.encoder.tokenizer)
    tokenise = kind.__call__
    monkeypatch.setattr(
        kind, "__call__", lambda self, text, **k: lengths.append(len(text)) or tokenise(self, text, **k)
    )
    with pytest.raises(ValueError, match="4,900,000 characters does not fit"):
        reward(["a"], ["b " * 2_450_000])
    assert reward(["c " * 2_000_000 + "a b"], ["d"]) == reward(["c " * 200 + "a b"], ["d"]) and max(lengths) < 50_000


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score missing.csv --model t5", "no file missing.csv"),
        ("score pairs.jsonl --model ./nowhere", "no model folder"),
        ("score pairs.jsonl --model t5 -o many.jsonl", "--overwrite"),
        ("score pairs.jsonl --model t5 --template {rubric}", "no 'rubric'"),
        ("score pairs.jsonl", "--model"),
        ("score pairs.jsonl --model t5 --base_model t5 --reduction mean", "single model"),
        ("show --model t5", "either a file"),
        ("score pairs.jsonl --model t5 --device cuda:99", "no device cuda:99"),
        ("score pairs.jsonl --model t5 --device gpu", "'gpu' is no device"),
        ("score pairs.jsonl --model runs/a/b", "no model folder runs/a/b"),
        ("rerank pairs.jsonl --model t5 --min_margin 1", "for --pairs"),
        ("filter pairs.jsonl --model t5 --keep 50", "not a share"),
    ],
)
def test_a_mistake_is_named(command, message, capsys):
    assert message in refusal(command, capsys)
