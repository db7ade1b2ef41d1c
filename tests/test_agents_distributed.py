"""Episodes on two real processes, against one. This file is also the job that the processes run."""

import os
import sys
from pathlib import Path

import pytest
import test_distributed
import torch
from accelerate.utils import gather_object
from test_agents import SAVING, Counter, adding
from tiny import assert_close, flat
from tiny_agent import ASKED, agent, agent_model, scripted

pytestmark = pytest.mark.slow

WORLD, RANK = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))


def build(folder):
    extra = {"environment_factory": Counter, "teacher_model": agent_model(1)}
    return agent(folder, adding, extra=extra, per_device_train_batch_size=4 // WORLD, optim="sgd", **SAVING)


def on_each_process(folder):
    (trainer := build(folder)).train()
    result = {"weights": flat(trainer.model), "metrics": trainer.evaluate(ASKED[:1])}  # one process has no row

    # Processes that share a vLLM engine must sample equally often, though only one of them calls a tool.
    episodes, encoder, draws = trainer.episodes, trainer.readable_model().encoder, []

    def draw(prompts, decoding, seeds):
        draws.append(gather_object([decoding]))
        return trainer.sampler.sample(prompts, decoding, seeds) if RANK else stop_at_once(prompts, decoding, seeds)

    stop_at_once = scripted(agent_model(), encoder.tokenizer, ["ok"])
    [rollout] = episodes.play(encoder, draw, ASKED[:1], [0], trainer.args.decoding, in_lockstep=True)
    assert len(draws) > 1 and (len(rollout.tokens.turns) > 1) == bool(RANK)
    torch.save(result, folder / f"result-{RANK}.pt")


def test_two_processes_train_as_one_does_and_one_resumes_their_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr(test_distributed, "JOBS", __file__)
    test_distributed.finish(test_distributed.start("agents", tmp_path / "two", test_distributed.one_machine()))
    first, second = (torch.load(tmp_path / "two" / f"result-{rank}.pt") for rank in (0, 1))
    (alone := build(tmp_path / "one")).train()
    assert first["weights"].equal(second["weights"]) and not first["weights"].equal(flat(agent_model()))
    assert_close(first["weights"], flat(alone.model), 2e-5)
    assert_close(second["metrics"]["eval_reward"], alone.evaluate(ASKED[:1])["eval_reward"], 1e-3)

    Counter.effects.clear()
    (resumed := build(tmp_path / "resumed")).train(tmp_path / "two" / "checkpoint-4")
    assert not Counter.effects
    assert_close(flat(resumed.model), first["weights"], 2e-5)


if __name__ == "__main__":
    on_each_process(Path(sys.argv[2]))
