"""The command never destroys or spoils what a user has, and names what stops it."""

import errno
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command import TRAINING, read, refusal, run
from safetensors import SafetensorError
from tiny import flat, tiny_model
from transformers import PreTrainedModel

from trl_induced_reward.models.loading import load_model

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
        (f"{TRAIN} --load_in_4bit", "Add use_peft"),
    ],
)
def test_a_mistake_is_named(command, message, capsys):
    assert message in refusal(command, capsys)
