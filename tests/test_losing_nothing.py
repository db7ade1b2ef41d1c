"""The command never destroys or spoils what a user has, and names what stops it."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from command import TRAINING, read, refusal, run, write
from safetensors import SafetensorError
from tiny import PAIRS, flat, saved, tiny_model, word_tokenizer
from transformers import PreTrainedModel

from trl_induced_reward import InducedRewardModel
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline import judge

pytestmark = pytest.mark.usefixtures("workplace")

TRAIN = f"train {TRAINING} --model llama"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.suffix != ".lock"}


@pytest.mark.parametrize("overwrite", ["", "--overwrite"])
@pytest.mark.parametrize(
    ("place", "flags"),
    [
        ("out", "--model out"),
        ("out", "--model link"),
        ("out", "--reward_model out"),
        ("out", "--start_dir out"),
        ("out/checkpoint-7", "--model out/checkpoint-7"),
        ("out/start", "--model out/start"),
        ("out/start", "--model out/start --teacher_forcing_steps 0"),
        ("mine", "--start_dir mine"),
    ],
)
def test_a_model_that_the_run_reads_is_never_replaced(place, flags, overwrite, capsys):
    shutil.copytree("llama", place)
    Path("link").symlink_to("out")
    before = contents()
    assert "--overwrite" not in refusal(f"{TRAIN} {flags} {overwrite}", capsys)
    assert before.items() <= contents().items()


def test_a_users_own_files_in_the_folder_stay(capsys):
    Path("out").mkdir()
    Path("out/README.md").write_text("My notes")
    Path("out/config.json").write_text('{"mine": 1}')
    assert "would replace: config.json" in refusal(TRAIN, capsys) and read("out/config.json") == {"mine": 1}
    Path("out/config.json").unlink()
    run(TRAIN)
    assert Path("out/README.md").read_text() == "My notes" and "synced" in Path("out/start/../results.json").read_text()


def test_what_is_overwritten_is_kept_until_the_new_run_has_finished(capsys):
    run(TRAIN)
    first = flat(load_model("out"))
    for _ in range(2):
        assert "not finite" in refusal(f"{TRAIN} --overwrite --learning_rate 1e30 --max_steps 3 --save_steps 1", capsys)
    assert flat(load_model("out/_replaced")).equal(first)
    run(f"{TRAIN} --overwrite --learning_rate 0.1")
    assert not Path("out/_replaced").exists() and not flat(load_model("out")).equal(first)


@pytest.mark.parametrize(("changed", "message"), [("llama", "starting weights"), ("t5", "rewards' weights")])
def test_a_finished_run_is_not_reported_again_after_weights_changed(changed, message, capsys):
    run(command := f"{TRAIN} --teacher_forcing_steps 0 --reward_model t5")
    run(command)
    tiny_model(changed, seed=5).save_pretrained(changed)
    assert f"its {message} have changed" in refusal(command, capsys)


def test_a_second_run_in_the_same_folder_is_refused(capsys):
    code = "from trl_induced_reward.storage import sole_use\nwith sole_use('out'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "Another run is using out" in refusal(f"{TRAIN} --overwrite", capsys) and not contents("out")
        other.kill()
    run(TRAIN)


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


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), SafetensorError("I/O error: No space left on device")]
)
def test_a_full_disk_is_named_with_the_place(error, capsys, monkeypatch):
    def full(*_, **__):
        raise error

    monkeypatch.setattr(PreTrainedModel, "save_pretrained", full)
    assert "No space left on the disk for out/start/checkpoint-2" in refusal(TRAIN, capsys)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("score pairs.jsonl --model t5 --device cuda:99", "no device cuda:99"),
        ("score pairs.jsonl --model t5 --device gpu", "'gpu' is no device"),
        ("score pairs.jsonl --model runs/a/b", "no model folder runs/a/b"),
        ("rerank pairs.jsonl --model t5 --min_margin 1", "for --pairs"),
        ("filter pairs.jsonl --model t5 --keep 50", "not a share"),
        (f"{TRAIN} --load_in_4bit", "Add use_peft"),
    ],
)
def test_a_mistake_is_named(command, message, capsys):
    assert message in refusal(command, capsys)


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
