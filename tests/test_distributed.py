"""Two real processes, against one."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from distributed_jobs import CASES, EVALUATED, build, fit, multimodal, on_servers, survive, weights
from tiny import assert_close, flat

from trl_induced_reward.models.loading import load_model

pytestmark = pytest.mark.slow

JOBS = Path(__file__).parent / "distributed_jobs.py"
DDP = Path(__file__).parents[1] / "examples" / "accelerate" / "ddp.yaml"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(job, folder, launch=None, **environment):
    launcher = [] if launch is None else ["-m", "accelerate.commands.launch", "--config_file", DDP, *launch]
    command = [str(part) for part in (sys.executable, *launcher, JOBS, job, folder)]
    environment = {
        **os.environ,
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        **environment,
    }
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def one_machine():
    return ["--main_process_port", free_port()]


def finish(*processes, killed=False):
    try:
        # The outputs are read side by side, because a process whose pipe is full would keep the other one waiting.
        outputs = ThreadPoolExecutor().map(lambda process: process.communicate(timeout=600)[0], processes)
        for process, output in zip(processes, outputs, strict=True):
            was_killed = process.returncode == -9 or "SIGKILL" in output
            assert was_killed if killed else process.returncode == 0, output
    finally:
        for process in processes:
            process.terminate()


@pytest.fixture(scope="module")
def ddp(tmp_path_factory):
    """Launched as two machines over loopback."""
    folder = tmp_path_factory.mktemp("ddp")
    meeting = ["--num_machines", 2, "--main_process_ip", "127.0.0.1", "--same_network", *one_machine()]
    finish(*(start("ddp", folder, [*meeting, "--machine_rank", rank]) for rank in (0, 1)))
    return folder


@pytest.fixture(scope="module")
def fsdp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    finish(start("fsdp", folder, one_machine()))
    return folder


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_processes_train_resume_evaluate_and_save_as_one_does(engine, case, request, tmp_path):
    assert_trains_as_one_does(request.getfixturevalue(engine), case, tmp_path)


def assert_trains_as_one_does(folder, case, tmp_path):
    alone = build(case, tmp_path)
    before = weights(alone.model)
    alone.train()
    first, second = (torch.load(folder / f"{case}-{rank}.pt") for rank in (0, 1))
    assert torch.equal(first["weights"], second["weights"]) and (first["weights"] - before).abs().max() > 1e-3
    assert_close(first["weights"], weights(alone.model), 2e-5)
    assert first["metrics"]["eval_loss"] == pytest.approx(alone.evaluate(EVALUATED)["eval_loss"], abs=1e-4)
    assert first["failure"] == (alone.failure and alone.failure.replace(str(tmp_path), str(folder / case)))
    assert bool(alone.failure) == (case == "collapse")
    if case not in ("gold", "routed", "judge"):
        assert first["log"]["reward"] == pytest.approx(alone.state.log_history[0]["reward"], abs=1e-3)
        assert first["log"]["only_here"] == 1
    if case != "lora":
        assert_close(flat(load_model(folder / case)), first["weights"], 1e-7)


def test_a_multimodal_model_learns_text_from_another_tokenizer_and_a_verifier_as_in_one_process(ddp, tmp_path):
    multimodal(tmp_path)
    assert_close(torch.load(ddp / "multimodal-1.pt"), torch.load(tmp_path / "multimodal-0.pt"), 2e-5)


def test_a_sharded_adapter_learns_from_two_servers_as_in_one_process(fsdp, tmp_path):
    on_servers(tmp_path)
    assert_close(torch.load(fsdp / "served-1.pt"), torch.load(tmp_path / "served-0.pt"), 1e-4)


def test_one_process_resumes_what_two_saved(ddp, tmp_path):
    trainer = build("llama", tmp_path)
    trainer.train(ddp / "llama" / "checkpoint-4")
    assert_close(weights(trainer.model), torch.load(ddp / "llama-0.pt")["weights"], 2e-5)


def test_killed_during_a_save_and_a_sync_in_one_process(tmp_path):
    for moment in ("save:3", "sync:1"):
        finish(start("survive", tmp_path / "killed", KILL_AT=moment), killed=True)
    for name in ("killed", "unbroken"):
        survive(tmp_path / name)
    assert torch.equal(*(torch.load(tmp_path / name / "weights-0.pt") for name in ("killed", "unbroken")))


def test_one_of_two_processes_killed_during_a_save(ddp, tmp_path):
    finish(start("survive", tmp_path, one_machine(), KILL_AT="rng:5"), killed=True)
    finish(start("survive", tmp_path, one_machine()))
    assert torch.equal(torch.load(tmp_path / "weights-1.pt"), torch.load(ddp / "unbroken" / "weights-1.pt"))


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_two_processes_fit_and_save_the_reward_that_one_does(engine, request, tmp_path):
    assert_fits_as_one_does(request.getfixturevalue(engine), tmp_path)


def assert_fits_as_one_does(folder, tmp_path):
    fit(tmp_path)
    expected = torch.load(tmp_path / "fit-0.pt")
    for rank in (0, 1):
        assert_close(torch.load(folder / f"fit-{rank}.pt"), expected, 1e-3)
