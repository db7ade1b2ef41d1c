"""The command never destroys or spoils what a user has, and names what stops it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command import TRAINING, optimizer_steps, read, refusal, run, write
from tiny import assert_close, flat, tiny_model

from trl_induced_reward import PatternReward
from trl_induced_reward.models.loading import load_model
from trl_induced_reward.pipeline.folders import Folders, Run, saving, weights_digest

pytestmark = pytest.mark.usefixtures("workplace")

TRAIN = f"train {TRAINING} --model llama"


def contents(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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


@pytest.mark.parametrize("again", ["--max_steps 4", pytest.param("--overwrite", marks=pytest.mark.slow)])
def test_a_users_files_outlive_the_run_that_they_were_put_into(again):
    run(command := f"{TRAIN} --teacher_forcing_steps 0 --reward_model t5 --use_peft --merge_adapter")
    in_place = ["merged/q4.gguf", "adapter_notes.txt", "model-q4.safetensors", "predictions-mine.json", "README.md"]
    moved = ["checkpoint-2/q4.gguf", "_replaced/notes.txt", "model.safetensors", "report.html", "merged/config.json"]
    mine = {name: f"{name} generated_from_trainer".encode() for name in in_place + moved}
    for name, text in mine.items():
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_bytes(text)
    run(f"{command} {again}")
    assert all(Path("out", name).read_bytes() == mine[name] for name in in_place)
    assert set(contents("out/_replaced").values()) | set(contents("out/checkpoint-2").values()) >= {
        mine[name] for name in moved
    }
    assert set(contents("out/_replaced").values()) <= set(mine.values())  # the earlier run itself is gone
    assert len(list(Path("out").glob("checkpoint-*/optimizer.pt"))) == 1 and load_model("out/merged")


def test_a_users_file_with_a_name_that_the_run_writes_is_kept():
    Path("out/checkpoint-1").mkdir(parents=True)
    mine = {"results.json": b"1", "run.json": b"2", "checkpoint-1/a": b"3", "vocab.json": b"4"}
    for name, text in mine.items():
        Path("out", name).write_bytes(text)
    with Folders(Path("out"), True, "none").claim(Path("out"), {}) as folder:
        with saving(Path("out")) as scratch:
            (scratch / "vocab.json").write_text("ours")
        folder.finish(Run("out", Path("out")))
    assert set(contents("out/_replaced").values()) == set(mine.values())


def test_a_change_anywhere_in_a_models_files_is_noticed():
    digests = {weights_digest("llama")}
    with Path("llama/model.safetensors").open("r+b") as file:
        file.truncate(2**27)
        digests.add(weights_digest("llama"))
        file.seek(2**14 + 1)  # between the blocks that a sampled digest would read
        file.write(b"changed")
    digests.add(weights_digest("llama"))
    Path("llama/chat_template.jinja").write_text("changed")
    assert len(digests | {weights_digest("llama")}) == 4


@pytest.mark.slow
def test_what_is_overwritten_is_kept_until_the_new_run_has_finished(capsys):
    run(TRAIN)
    first = flat(load_model("out"))
    for _ in range(2):
        assert "not finite" in refusal(f"{TRAIN} --overwrite --learning_rate 1e30 --max_steps 3 --save_steps 1", capsys)
    assert flat(load_model("out/_replaced")).equal(first)
    run(f"{TRAIN} --overwrite --learning_rate 0.1")
    assert not Path("out/_replaced").exists() and not flat(load_model("out")).equal(first)


@pytest.mark.slow
@pytest.mark.parametrize(("changed", "message"), [("llama", "model's weights"), ("t5", "rewards' weights")])
def test_a_finished_run_is_not_reported_again_after_weights_changed(changed, message, capsys):
    run(command := f"{TRAIN} --teacher_forcing_steps 0 --reward_model t5")
    run(command)
    tiny_model(changed, seed=5).save_pretrained(changed)
    assert f"its {message} changed" in refusal(command, capsys)


@pytest.mark.slow
def test_a_second_run_in_the_same_folder_is_refused(capsys):
    code = "from trl_induced_reward.storage.files import sole_use\nwith sole_use('out'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert "Another run is using out" in refusal(f"{TRAIN} --overwrite", capsys)
        assert [path.suffix for path in contents("out")] == [".lock"]
        other.kill()
    run(TRAIN)
    assert not list(Path("out").rglob("*.lock"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{TRAIN} --load_in_4bit", "Add use_peft"),
    ],
)
def test_a_mistake_is_named(command, message, capsys):
    assert message in refusal(command, capsys)


@pytest.mark.slow
def test_overwrite_starts_a_finished_run_again_and_goes_on_with_an_interrupted_one(capsys):
    run(command := f"{TRAIN} --max_steps 4")
    first = flat(load_model("out"))
    with optimizer_steps(interrupt_at=2 + 3) as taken:
        assert "same command resumes" in refusal(f"{command} --overwrite", capsys)
        run(f"{command} --overwrite")
        assert len(taken) == 2 + 4
        run(command)
        assert len(taken) == 2 + 4
    assert_close(flat(load_model("out")), first)
    assert not Path("out/_replaced").exists()


def test_more_steps_extend_a_finished_run(capsys):
    command = f"{TRAIN} --teacher_forcing_steps 0 --reward_model t5 --lr_scheduler_type constant --sync_steps 1"
    command += " --learning_rate 0.01"
    run(f"{command} --max_steps 4 --output_dir whole")
    run(command)
    with optimizer_steps() as taken:
        run(f"{command} --max_steps 4")
    assert len(taken) == 2
    assert_close(flat(load_model("out")), flat(load_model("whole")))
    extended, whole = (read(f"{name}/results.json") for name in ("out", "whole"))
    assert extended["rows"][-1]["outputs"] == whole["rows"][-1]["outputs"]
    assert [step for step, _ in extended["curves"]["synced"]] == [0, 1, 2, 3, 4]
    assert "max_steps was 4 and is now 3" in refusal(f"{command} --max_steps 3", capsys)
    write("other.jsonl", read("many.jsonl")[1:])
    assert "run: its training data changed. " in refusal(f"{command} --max_steps 6 --dataset_name other.jsonl", capsys)
    shutil.rmtree("out/checkpoint-4")
    assert "no checkpoint to resume from" in refusal(f"{command} --max_steps 6", capsys)


def test_an_unfinished_run_may_go_on_with_another_length_target():
    folders = Folders(Path("out"), overwrite=False, last_file="results.json")
    with folders.claim(Path("out"), {"seed": 1}):
        Path("out/checkpoint-2").mkdir()
    with folders.claim(Path("out"), {"seed": 1, "target_length": "start"}):
        assert read("out/run.json")["settings"]["target_length"] == "start" and Path("out/checkpoint-2").is_dir()


def test_a_failed_run_keeps_its_model_and_report_and_fails_the_command_each_time(capsys):
    PatternReward("never said").save_pretrained("constant")
    command = f"{TRAIN} --teacher_forcing_steps 0 --reward_model constant"
    with optimizer_steps() as taken:
        messages = [refusal(command, capsys) for _ in range(2)]
    assert messages[0] == messages[1] and "The run in out failed" in messages[0] and len(taken) == 2
    assert "synced failed" in Path("out/report.html").read_text() and Path("out/model.safetensors").is_file()


# The release 0c117c1 wrote these folders with this command. It fine-tuned the chat model first, as it then did unasked.
STORED = Path(__file__).parent / "stored" / "runs_2"
STORED_COMMAND = (
    "train --model model --dataset_name rows.jsonl --chat --max_steps 4 --max_completion_length 6 "
    "--per_device_train_batch_size 4 --use_cpu --disable_tqdm true"
)


@pytest.mark.parametrize(("folder", "steps"), [("finished", 0), ("broken", 2)])
def test_a_run_of_the_last_release_is_resumed_and_scored(folder, steps):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with optimizer_steps() as taken:
        run(f"{STORED_COMMAND} --repetition_weight 1 --learning_rate 0.01 --output_dir {folder}")
    assert len(taken) == steps
    assert_close(flat(load_model(folder)), flat(load_model(STORED / "finished")))
    then, now = read(f"{STORED}/finished/results.json")["rows"], read(f"{folder}/results.json")["rows"]
    assert all(old["scores"].items() <= new["scores"].items() for old, new in zip(then, now, strict=True))


@pytest.mark.slow
def test_a_fitted_run_of_the_last_release_goes_on_as_it_began():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    with optimizer_steps() as taken:
        run(f"{STORED_COMMAND} --method fitted --num_samples 8 --output_dir fitted_broken")
    assert len(taken) == 2 and not read("fitted_broken/results.json")["start_is_fine_tuned"]


# The release cebaac3 wrote these folders from the model and the rows in runs_2. Files that no test reads are left out.
COMMANDS_3 = {
    "trained": f"{STORED_COMMAND} --teacher_forcing_steps 2 --learning_rate 0.01",
    "compared": f"compare {STORED_COMMAND.removeprefix('train')} --teacher_forcing_steps 1 --config arms.yaml",
}


@pytest.fixture
def runs_3(workplace):
    shutil.copytree(STORED / "model", "model")
    shutil.copy(STORED / "rows.jsonl", ".")
    shutil.copytree(STORED.with_name("runs_3"), ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("runs_3")
def test_an_interrupted_run_of_format_3_resumes_on_its_own_rows_only(capsys):
    write("other.jsonl", read("rows.jsonl")[::-1])
    command = f"{COMMANDS_3['trained']} --output_dir broken"
    assert "its training data changed" in refusal(f"{command} --dataset_name other.jsonl", capsys)
    with optimizer_steps() as taken:
        run(command)
        run(command)
    assert len(taken) == 2
    assert_close(flat(load_model("broken")), flat(load_model("unbroken")))


@pytest.mark.usefixtures("runs_3")
def test_a_comparison_of_format_3_is_reported_on_its_own_rows(capsys):
    then, folders = read("compared/results.json"), set(Path("compared").glob("start*"))
    with optimizer_steps() as taken:
        for _ in range(2):
            run(f"{COMMANDS_3['compared']} --output_dir compared")
    now = read("compared/results.json")
    assert not taken and now["prompts"] == then["prompts"] and "too high" in capsys.readouterr().out
    assert [row["scores"]["rougeL"] for row in now["rows"]] == [row["scores"]["rougeL"] for row in then["rows"]]
    assert read("compared/_replaced/results.json") == then and set(Path("compared").glob("start*")) == folders


@pytest.mark.slow
def test_a_run_of_two_methods_goes_on_from_its_second_half(capsys):
    command = f"{TRAIN} --teacher_forcing_steps 0 --method gold_synced --max_steps 4"
    with optimizer_steps(interrupt_at=3) as taken:
        refusal(command, capsys)
        run(command)
    assert len(taken) == 4
    assert "max_steps was 4 and is now 8" in refusal(f"{command} --max_steps 8", capsys)  # its halves would move
