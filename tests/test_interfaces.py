"""Each file in `parts/` adds a sampler, a scorer or a controller through public names alone."""

import ast
from pathlib import Path

import pytest
from parts.remote_sampler import RemoteSampler, Server
from parts.token_budget import TokenBudget
from parts.top_k_scorer import TopKScorer
from tiny import assert_close, flat, logs, step_taken, synced, tiny_model, word_tokenizer

from trl_induced_reward import InducedRewardModel

ROOT = Path(__file__).parents[1]
RUN = {"max_steps": 5, "sync_steps": 3, "optim": "sgd", "save_strategy": "steps", "save_steps": 4}


def test_a_remote_sampler_trains_and_resumes_as_the_local_one(tmp_path):
    servers = [Server(tiny_model(seed=9)) for _ in range(2)]
    remote, resumed = (synced(tmp_path, extra={"sampler": RemoteSampler(server)}, **RUN) for server in servers)
    assert_close(step_taken(remote), step_taken(synced(tmp_path / "local", **RUN)))
    resumed.train(tmp_path / "checkpoint-4")
    assert flat(resumed.model).equal(flat(remote.model)) and [server.uploads for server in servers] == [2, 1]


def test_a_top_k_scorer_of_the_whole_vocabulary_gives_the_local_gradient(tmp_path):
    judge = tiny_model(seed=1)
    rewards = InducedRewardModel(judge, word_tokenizer()), TopKScorer(judge, 16), TopKScorer(judge, 3)
    local, whole, three = (step_taken(synced(tmp_path / str(i), reward=r, **RUN)) for i, r in enumerate(rewards))
    assert_close(whole, local, 1e-5)
    assert (three - local).abs().max() > 1e-4


def test_a_new_controller_steers_logs_and_resumes(tmp_path):
    def build(budget):
        options = RUN | {"optim": "adamw_torch", "max_steps": 8}
        return synced(tmp_path / str(budget), extra={"controllers": [TokenBudget(5, budget)]}, **options)

    strict, lax, resumed = build(0.0), build(1.0), build(0.0)
    strict.train()
    lax.train()
    assert [entry["budget/penalty"] for entry in logs(strict)] == [1, 2, 3, 4, 5, 6, 7, 8]
    assert logs(strict)[-1]["budget/probability"] < 0.7 * logs(lax)[-1]["budget/probability"]
    resumed.train(tmp_path / "0.0" / "checkpoint-4")
    assert flat(resumed.model).equal(flat(strict.model))
    strict.args.output_dir = str(tmp_path / "again")
    strict.train()
    assert logs(strict)[0]["budget/penalty"] == 1


@pytest.mark.parametrize("folder", ["tests/parts", "trl_induced_reward/trainers", "trl_induced_reward/pipeline"])
def test_no_part_reaches_into_anothers_private_attributes(folder):
    libraries_own = {"_n_gpu", "_shared_state", "_name_or_path", "_replace", "_asdict", "_VALID_DICT_FIELDS"}
    reaches = [
        f"{path.name}: {ast.unparse(node)}"
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if ast.unparse(node.value) not in ("self", "super()") and node.attr not in libraries_own
    ]
    assert reaches == []
