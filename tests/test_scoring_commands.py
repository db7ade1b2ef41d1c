"""The commands that apply a reward to a file: score, filter, rerank, check and show."""

import multiprocessing
import os
from itertools import chain
from pathlib import Path

import pytest
import torch
from command import read, refusal, run, write
from datasets import Dataset
from stand_in import StandIn
from tiny import PAIRS, byte_tokenizer, saved, step_taken, tiny_model, word_tokenizer
from trl import DPOConfig, DPOTrainer

from trl_induced_reward import InducedRewardModel, RepetitionReward, TokenCredit
from trl_induced_reward.data.choosing import reranked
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


def test_a_pair_has_no_empty_side_and_keeps_a_tool_call(caplog):
    calls = [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}]
    sides = {"a": {"b": 3, "c": 2, " ": 1}, "d": {"": 3, "e": 2}, "f": {"g": 2}}
    groups = [[{"prompt": p, "completion": c, "score": x} for c, x in scores.items()] for p, scores in sides.items()]
    groups[-1].append({"prompt": "f", "completion": calls, "score": 1})
    pairs = reranked([{"candidates": rows} for rows in groups], chain(*groups), pairs=True, min_margin=0, chat=False)
    assert [(pair["chosen"], pair["rejected"]) for pair in pairs] == [
        ("b", "c"),
        ([{"role": "assistant", "content": "g"}], calls),
    ]
    assert "2 empty candidates" in caplog.text and "1 prompts gave no pair" in caplog.text


@pytest.mark.parametrize(
    ("command", "mine"),
    [
        ("filter pairs.jsonl --model rule -o out.jsonl", "out.jsonl.partial.jsonl"),
        ("filter mine.jsonl --model rule -o ./mine.jsonl", "mine.jsonl"),
        ("evaluate pairs.jsonl --predictions mine.json -o mine.json", "mine.json"),
    ],
)
def test_a_command_replaces_neither_its_input_nor_a_file_with_its_journals_name(command, mine, capsys):
    RepetitionReward(n=1).save_pretrained("rule")
    write(mine, PAIRS)
    assert mine in refusal(f"{command} --overwrite", capsys)
    assert Path(mine).read_text() == Path("pairs.jsonl").read_text()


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
    rows, scored, results = PAIRS * 3, [], judge.FileJudge._results
    monkeypatch.setattr(judge, "_ROWS_AT_ONCE", 8)
    run("score pairs.jsonl --model t5 -o expected.jsonl")
    write("in.jsonl", [*rows[:18], {"prompt": "a", "completion": "b " * 5000}, *rows[19:]])
    message = refusal(f"score in.jsonl --model t5 -o {output}", capsys)
    partial = Path(f"{output}.partial.jsonl")
    assert "in.jsonl, line 19: A completion of" in message and partial.name in message
    assert len(read(partial.name)) == 18 and not Path(output).exists()

    partial.write_bytes(partial.read_bytes()[:-9])  # as a kill leaves it
    write("in.jsonl", rows)
    monkeypatch.setattr(
        judge.FileJudge, "_results", lambda self, rows, how: scored.extend(rows) or results(self, rows, how)
    )
    run(f"score in.jsonl --model t5 -o {output}")
    assert len(scored) == 7 and not partial.exists()
    run(f"score {output} --model t5 -o again.jsonl")
    expected = [row["score"] for row in read("expected.jsonl")] * 3
    assert [float(row["original_score"]) for row in read("again.jsonl")] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("change", ["weights", "chat template", "served model"])
def test_finished_rows_are_not_reused_under_another_model(change, capsys, caplog):
    write("in.jsonl", [*PAIRS[:2], {"prompt": "a", "completion": "b " * 5000}])
    tokenizer = word_tokenizer(chat=True)
    with StandIn("llama") as server:
        score = f"score in.jsonl --chat --model {server.url if change == 'served model' else 'llama'} -o"
        refusal(f"{score} out.jsonl", capsys)
        refusal(f"{score} out.jsonl", capsys)
        assert "Resuming after the 2 rows" in caplog.text
        before = read("out.jsonl.partial.jsonl")[0]["score"]
        if change == "served model":
            server.models["llama"] = tiny_model(seed=5)
        elif change == "weights":
            tiny_model(seed=5).save_pretrained("llama")
        else:
            tokenizer.chat_template = "h " + tokenizer.chat_template
            tokenizer.save_pretrained("llama")
        write("in.jsonl", PAIRS[:2])
        run(f"{score} out.jsonl")
        run(f"{score} fresh.jsonl")
    assert read("out.jsonl") == read("fresh.jsonl") and read("out.jsonl")[0]["score"] != before


def test_a_killed_command_leaves_nothing_behind_once_it_has_run_again():
    RepetitionReward(n=1).save_pretrained("rule")
    command, before = "score pairs.jsonl --model rule -o out.jsonl", set(os.listdir())

    def die_while_scoring():
        judge.FileJudge._results = lambda *_: os._exit(9)
        run(command)

    (process := multiprocessing.get_context("fork").Process(target=die_while_scoring)).start()
    process.join()
    assert process.exitcode == 9 and len(set(os.listdir()) - before) > 1
    run(command)
    assert set(os.listdir()) - before == {"out.jsonl"}


@pytest.mark.parametrize("flags", ["--model short", "--model llama --base_model short"])
def test_each_row_whose_prompt_was_cut_is_marked(flags, capsys):
    saved(tiny_model(max_position_embeddings=16), "short")
    sizes = [(2, 1), (20, 1), (10, 10), (2, 2)]
    rows = [{"prompt": "a " * asked, "completion": "b " * said, "note": ""} for asked, said in sizes]
    write("in.jsonl", [*rows[:3], rows[3] | {"note": "long " * 50}])
    run(f"score in.jsonl {flags} -o out.jsonl")
    assert [row.get("prompt_truncated", False) for row in read("out.jsonl")] == [False, True, True, False]
    run("filter out.jsonl --model llama --keep 100% -o again.jsonl")
    assert not any(row.get("prompt_truncated") for row in read("again.jsonl"))
    run(f"rerank in.jsonl {flags} -o best.jsonl")
    assert [row.get("prompt_truncated", False) for row in read("best.jsonl")] == [False, True, True]
    run(f"check in.jsonl {flags} -o check.json")
    assert read("check.json")["truncated_rows"] == ["in.jsonl, line 2", "in.jsonl, line 3"]
    capsys.readouterr()
    run(f"show in.jsonl {flags}")
    assert capsys.readouterr().out.count("[cut to fit the model]") == 2


class Picky:
    """A dense reward of -1 for each character. It does not judge a completion with an x."""

    def score(self, prompts, completions, **_):
        return [None if "x" in text else TokenCredit([-len(text)], [(0, len(text))]) for text in completions]

    def __call__(self, prompts, completions, **_):
        return [row and row.score for row in self.score(prompts, completions)]


@pytest.mark.parametrize("reward", [Picky(), Picky().__call__], ids=["dense", "scalar"])
def test_a_row_that_the_reward_does_not_judge_counts_for_nothing(reward, monkeypatch):
    monkeypatch.setattr(judge, "open_reward", lambda name: reward)
    write("in.jsonl", [{"prompt": p, "completion": c} for p, c in ["ax", ("a", "bb"), "ab", "cx"]])
    run("score in.jsonl --model picky -o scored.csv")
    run("filter scored.csv --model picky --keep 50% -o kept.jsonl")
    assert [(row["completion"], row["original_score"]) for row in read("kept.jsonl")] == [("b", "-1.0")]
    run("score in.jsonl --model picky -o scored.jsonl")
    assert [row["score"] for row in read("scored.jsonl")] == [None, -2, -1, None]
    run("rerank in.jsonl --model picky --pairs -o dpo.jsonl")
    assert [(row["chosen"], row["rejected"]) for row in read("dpo.jsonl")] == [("b", "bb")]
    write("in.jsonl", [{"prompt": "x", "chosen": c, "rejected": r} for c, r in [("b", "bb"), "xb", "bx"]])
    run("check in.jsonl --model picky -o check.json")
    found = read("check.json")
    agreement, tricks = found["figures"].values()
    assert (found["rows"], found["unjudged_rows"], agreement["the reward"]["value"]) == (1, 2, 100)
    assert "copied prompt" not in tricks and "empty" in tricks


def test_a_system_column_reaches_the_model_and_is_announced_once(caplog):
    write("in.jsonl", [{"system": text, "question": "a", "answer": "b"} for text in "cd"])
    run("score in.jsonl --model llama -o out.jsonl")
    prompts = [[{"role": "system", "content": text}, {"role": "user", "content": "a"}] for text in "cd"]
    expected = InducedRewardModel("llama")(prompts, ["b", "b"])
    assert [row["score"] for row in read("out.jsonl")] == pytest.approx(expected, abs=1e-4)
    assert caplog.text.count("'system' as the system message") == 1


@pytest.mark.parametrize(("command", "cell"), [("check", {"score": "good"}), ("rerank", {"candidates": "b"})])
def test_a_refused_row_is_named_by_its_line(command, cell, capsys):
    RepetitionReward(n=1).save_pretrained("rule")
    write("in.jsonl", [{**PAIRS[0], "score": 1}, PAIRS[1] | cell])
    Path("in.jsonl").write_text("\n" + Path("in.jsonl").read_text())
    assert "in.jsonl, line 3" in refusal(f"{command} in.jsonl --model rule", capsys)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json", "reward.json"])
def test_a_damaged_model_is_named(file, capsys):
    InducedRewardModel("t5").save_pretrained("saved")
    Path("saved", file).write_bytes(Path("saved", file).read_bytes()[:-20])
    assert "saved" in refusal("score pairs.jsonl --model saved", capsys)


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
        ("score pairs.jsonl --model t5 --device gpu", "'gpu' is not a device"),
        ("score pairs.jsonl --model runs/a/b", "no model folder runs/a/b"),
        ("rerank pairs.jsonl --model t5 --min_margin 1", "only with --pairs"),
        ("filter pairs.jsonl --model t5 --keep 50", "not a share"),
    ],
)
def test_a_mistake_is_named(command, message, capsys):
    assert message in refusal(command, capsys)
