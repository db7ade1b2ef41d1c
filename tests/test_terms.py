"""The sum of rewards obeys its identities on random trees of rewards, and has the values of the plain formula."""

import math
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from tiny import (
    ONE_SGD_STEP,
    STOP,
    assert_close,
    fix_samples,
    flat_gradient,
    logs,
    plain_log_probs,
    plain_logits,
    step_taken,
    synced,
    tiny_model,
    word_tokenizer,
    wrap,
)

from trl_induced_reward import (
    AverageReward,
    ContrastReward,
    InducedRewardModel,
    PatternReward,
    RatioReward,
    Rollout,
    RoutedReward,
    Scorer,
    Signals,
)
from trl_induced_reward.protocols import Tokens
from trl_induced_reward.rewards.kl import KL_PENALTY, KLScorer
from trl_induced_reward.rewards.mixture import RewardMixture
from trl_induced_reward.rewards.scoring import Scoring
from trl_induced_reward.trainers import reinforce

POLICY, INITIAL, CPU = wrap(tiny_model()), wrap(tiny_model(seed=3)), torch.device("cpu")
ROWS, SEEDS = 12, range(12)


@cache
def teacher(seed):
    return InducedRewardModel(tiny_model(seed=seed), word_tokenizer())


def function(salt, offset=0.0, scale=1.0, kind="score"):
    """Scores that follow from the text alone. It leaves about one row in five unjudged."""

    def score(completions, **_):
        draws = [zlib.crc32(f"{salt}{text}".encode()) % 5 for text in completions]
        return [None if x == 4 else x % 2 if kind == "verifier" else offset + scale * x for x in draws]

    score.kind = kind
    return score


def abstains(completions, **_):
    return [None] * len(completions)


class AbstainsDensely:
    def score(self, prompts, completions, **_):
        return abstains(completions)


def random_reward(draw, depth=2):
    leaves = [
        lambda: function(draw.random()),
        lambda: function(draw.random(), kind="verifier"),
        lambda: PatternReward(draw.choice("abc"), draw.uniform(-2, 2)),
        lambda: teacher(draw.choice([1, 2])),
        lambda: AverageReward([teacher(1), PatternReward("b")]),
        lambda: ContrastReward(teacher(1), teacher(2)),
        lambda: RatioReward(teacher(1), teacher(2)),
    ]
    branches = [
        lambda: [random_reward(draw, depth - 1) for _ in range(2)],
        lambda: RoutedReward({route: random_reward(draw, depth - 1) for route in "xy"}, f"route{depth}"),
    ]
    return draw.choice(branches if depth and draw.random() < 0.7 else leaves)()


def random_step(seed):
    """Rollouts, and settings for them."""
    draw = random.Random(seed)
    group, rollouts = draw.choice([1, 2]), []
    for number in range(ROWS):
        if number % group == 0:
            row = {"prompt": "a b"} | {f"route{depth}": draw.choice("xy") for depth in range(4)}
        tokens = Tokens((3, 4), (*draw.choices(range(3, 7), k=draw.randint(0, 4)), STOP))
        log_probs = plain_log_probs(INITIAL.module, *tokens).detach() * 0.9
        rollouts.append(Rollout(row, tokens, log_probs, POLICY.encoder.decode(tokens.completion), False, None))
    args = SimpleNamespace(
        num_generations=group,
        divergence=draw.choice(["reverse_kl", "symmetric_kl", "forward_kl"]),
        score_objective=draw.choice(["log_mean", "log_mean", "mean"]),
        verifier_likelihood=draw.random() < 0.5,
        entropy_coef=0.5,
        discount=0.6,
        temperature=1.0,
        ratio_cap=2.0,
        exact_term=True,
        baseline="centred",
        reward_scale=1.0,
        mask_truncated_completions=False,
        loss_normalization="tokens",
    )
    return rollouts, args


def gradient(rewards, rollouts, args, processes=1):
    """Each process is a thread, and `gather_object` joins their lists."""
    scoring = Scoring(POLICY.encoder, CPU, CPU, exact=True)
    mixture = RewardMixture(rewards, None, scoring)
    mixture.penalty, size = KLScorer(INITIAL, scoring, 1.0), len(rollouts) // processes
    parts = [rollouts[rank * size : (rank + 1) * size] for rank in range(processes)]
    signals = [mixture.signals(part) for part in parts]
    barrier, local, shared = threading.Barrier(processes, timeout=20), threading.local(), [None] * processes

    def gather(own):
        shared[local.rank] = own
        barrier.wait()
        everyones = [value for part in shared for value in part]
        barrier.wait()
        return everyones

    def batch(rank):
        local.rank, own = rank, SimpleNamespace(**vars(args), own_places=range(rank * size, (rank + 1) * size))
        weights = mixture.weights | {KL_PENALTY: 0.3}
        return reinforce.with_returns(parts[rank], signals[rank], mixture, weights, reinforce.ScoreFloors(), own)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(processes) as pool:
        patch.setattr(reinforce, "gather_object", gather)
        batches = list(pool.map(batch, range(processes)))
    result = flat_gradient(sum(reinforce.reinforce_loss(POLICY, each, args)[0] for each in batches), POLICY.module)
    assert result.norm() > 0.1
    return result


def assert_same(first, second):
    assert (first - second).norm() < 1e-4 * first.norm()


@pytest.mark.parametrize("seed", SEEDS)
def test_lists_routes_abstaining_rewards_and_processes_change_no_gradient(seed):
    reward, step = random_reward(random.Random(seed)), random_step(seed)
    expected = gradient([reward], *step)
    assert_same(expected, gradient([[[reward]]], *step))
    assert_same(expected, gradient(RoutedReward({"x": reward, "y": [reward, abstains]}, "route3"), *step))
    assert_same(expected, gradient([abstains, reward, AbstainsDensely()], *step))
    assert_same(expected, gradient([reward], *step, processes=3))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_constant_added_to_one_routes_scores_changes_no_gradient(seed):
    draw, step = random.Random(seed), random_step(seed)
    first, second = random_reward(draw, 1), random_reward(draw, 1)
    plain, shifted = (
        gradient(RoutedReward({"x": [first, function(1)], "y": [second, function(2, offset)]}, "route3"), *step)
        for offset in (0.0, 1e4)
    )
    assert_same(plain, shifted)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("scale", [1e-6, 1e4])
def test_without_a_teacher_the_scale_of_the_scores_changes_no_gradient(scale, seed):
    rollouts, args = random_step(seed)
    args.score_objective = "log_mean"
    plain, scaled = ([function(1, -3 * x, x), PatternReward("a", x)] for x in (1.0, scale))
    assert_same(gradient(plain, rollouts, args), gradient(scaled, rollouts, args))


def test_a_part_that_abstains_leaves_a_row_the_scores_of_the_other_parts():
    call, pattern = {"prompts": ["a"], "completions": ["b b"], "route": ["x"]}, PatternReward("b", 3.0)
    assert RoutedReward({"x": [pattern, abstains]}, "route")(**call) == [6]
    assert AverageReward([pattern, AbstainsDensely()])(**call) == [3]
    assert RoutedReward({"x": [abstains, AbstainsDensely()]}, "route")(**call) == [None]


def test_a_dense_reward_is_clipped_whole_however_many_tokens_share_it():
    rollout = Rollout({"prompt": "a"}, Tokens((3,), (4, 5, 6, STOP)), torch.zeros(4), "b c d", False, None)
    scoring = Scoring(POLICY.encoder, CPU, CPU, scale=2.0, clip=1.5)
    [signals] = RewardMixture(PatternReward("b c d", 5.0), None, scoring).signals([rollout]).values()
    assert_close(signals.sampled.sum(), 1.5)


def test_the_data_set_is_read_once_for_all_routes():
    scorers, rows = {route: Scorer() for route in "xy"}, [{"route": route} for route in "xyx"]
    for scorer in scorers.values():
        scorer.rows = []
        scorer.check = scorer.rows.extend
    RewardMixture(RoutedReward(scorers, "route"), None, Scoring(POLICY.encoder, CPU, CPU)).check(iter(rows))
    assert scorers["x"].rows == rows[::2] and scorers["y"].rows == rows[1:2]


SAMPLES = [(4, 5, STOP), (6, STOP), (7, 7, 8, STOP), (STOP,)]
IN_ORDER = {**ONE_SGD_STEP, "train_sampling_strategy": "sequential"}


def log_probs_of(policy, rows=range(4)):
    return [plain_log_probs(policy, (3, 4), SAMPLES[row]) for row in rows]


def state_kls(policy, initial, rows=range(4), forward=False):
    ours, theirs = (
        torch.cat([plain_logits(model, (3, 4), SAMPLES[row]) for row in rows]).log_softmax(-1)
        for model in (policy, initial)
    )
    first, second = (theirs.detach(), ours) if forward else (ours, theirs.detach())
    return (first.exp() * (first - second)).sum(-1)


def moved_trainer(folder, reward, rows, **options):
    """Its policy has moved from the initial one to `tiny_model(seed=2)`, so the KL penalty has a gradient."""
    trainer = synced(folder, None, reward, rows, **IN_ORDER | options)
    trainer.model.load_state_dict(tiny_model(seed=2).state_dict())
    fix_samples(trainer, tiny_model(seed=2), SAMPLES)
    return trainer


def test_a_score_ascends_the_log_of_its_pass_rate_minus_the_kl(tmp_path):
    trainer = moved_trainer(
        tmp_path, lambda completions, **_: [text == "d" for text in completions], [{"prompt": "a b"}]
    )
    step, policy = step_taken(trainer), tiny_model(seed=2)
    advantages, kls = [-1 / 3, 1, -1 / 3, -1 / 3], state_kls(policy, tiny_model())  # each minus the others' mean
    passes = sum(x / 0.25 * row.sum() for x, row in zip(advantages, log_probs_of(policy), strict=True))
    gaps = [(ours - theirs).tolist() for ours, theirs in zip(*map(log_probs_of, (policy, tiny_model())), strict=True)]
    later = torch.tensor(
        [sum(0.95**i * x for i, x in enumerate(row[t + 1 :], 1)) for row in gaps for t in range(len(row))]
    )
    charged = kls.sum() + (later - later.mean()) @ torch.cat(log_probs_of(policy))
    charged = charged + 0.5 * state_kls(policy, tiny_model(), forward=True).sum()
    assert_close(step, flat_gradient((passes - 0.06 * charged) / 10, policy))
    assert_close([logs(trainer)[0]["kl"], logs(trainer)[0]["kl/completion"]], [kls.mean().item(), kls.sum().item() / 4])


@pytest.mark.parametrize("exact_term", [True, False])
def test_the_logged_kl_is_the_policys_and_not_its_lagged_copys(exact_term, tmp_path):
    options = {"max_steps": 3, "sync_steps": 3, "per_device_train_batch_size": 16, "exact_term": exact_term}
    trainer = synced(tmp_path, None, function(1), **options)
    trainer.train()
    first, _, last = (entry["kl"] for entry in logs(trainer))
    assert abs(first) < 1e-5 and last > 0.01


def test_a_routed_score_keeps_its_kl_penalty_and_the_teachers_rows_have_none(tmp_path):
    rows = [{"prompt": "a b", "route": route} for route in "xyyx"]
    reward = RoutedReward({"x": teacher(1), "y": lambda completions, **_: [1.0] * len(completions)}, "route")
    trainer = moved_trainer(tmp_path, reward, rows, discount=0.0, divergence="forward_kl")
    step, policy = step_taken(trainer), tiny_model(seed=2)
    ours, theirs = (
        torch.cat([plain_logits(model, (3, 4), SAMPLES[row]) for row in (0, 3)])
        for model in (policy, tiny_model(seed=1))
    )
    distilled = 0.5 * ((theirs.detach() / 0.5).softmax(-1) * ours.log_softmax(-1)).sum()
    kls = state_kls(policy, tiny_model(), [1, 2])
    charged = kls.sum() + 0.5 * state_kls(policy, tiny_model(), [1, 2], forward=True).sum()
    assert_close(step, flat_gradient((distilled - 0.06 * charged) / 10, policy))
    assert_close(logs(trainer)[0]["kl/completion"], kls.sum() / 2)


class Fixed(Scorer):
    def __init__(self, kind="score", **fields):
        self.kinds, self.fields = {kind}, {name: torch.tensor(values) for name, values in fields.items()}

    def signals(self, rollouts):
        return Signals(**self.fields)


def returns(*scorers, floors=None, **settings):
    rows = [Tokens((3, 4), ids) for ids in [(4, 5, STOP), (6, STOP), (STOP,)]]
    rollouts = [Rollout({}, row, torch.full((len(row.completion),), -0.01), "", False, None) for row in rows]
    plain = {"num_generations": 1, "score_objective": "mean", "discount": 0.0, "entropy_coef": 0.0}
    args = SimpleNamespace(
        **vars(random_step(0)[1]) | plain | {"verifier_likelihood": True} | settings, own_places=range(3)
    )
    mixture = RewardMixture(scorers, None, Scoring(POLICY.encoder, CPU, CPU))
    floors = floors or reinforce.ScoreFloors()
    return reinforce.with_returns(rollouts, mixture.signals(rollouts), mixture, mixture.weights, floors, args).weights


def test_each_term_is_centred_on_the_rows_that_it_judges():
    dense = Fixed(sampled=[0.0, 1.0, 2.0, math.nan, math.nan, 5.0])
    found = returns(Fixed(scalars=[math.nan, 1.0, 3.0]), dense, Fixed(scalars=[30.0, 0.0, 0.0]))
    assert_close(found, [18, 19, 20, -11, -11, -6])


def test_what_the_text_has_already_earned_is_a_tokens_baseline():
    earned = [math.nan, 0.25, 0.25, math.nan, 0.5, math.nan]
    assert_close(returns(Fixed(scalars=[1.0, 0.0, 0.5], earned=earned)), [0.5, 0.75, 0.75, -0.5, -0.5, 0])


def test_only_a_verifier_trains_by_the_likelihood_of_its_verdicts():
    assert_close(returns(Fixed(scalars=[0.0, 1.0, 1.0]))[0], -2 / 3)
    assert_close(returns(Fixed("verifier", scalars=[0.0, 1.0, 1.0])), [-5, -5, -5, 1, 1, 1])


def test_scores_that_differ_only_by_rounding_give_no_gradient():
    rounded = Fixed()
    rounded.fields = {"scalars": torch.tensor([0.1 + 0.2, 0.3, 0.3], dtype=torch.float64)}
    assert returns(rounded, score_objective="log_mean").abs().max() < 1e-6


def test_a_score_that_is_earned_and_lost_again_gives_bounded_returns():
    lost = Fixed(scalars=[1e-6, 2e-6, 1e-6], earned=[math.nan, 0.9, 0.9, math.nan, math.nan, math.nan])
    assert_close(returns(lost, score_objective="log_mean")[1:3], [-3, -3])


def test_small_differences_among_good_scores_stay_small_after_the_scores_have_risen():
    floors, good = reinforce.ScoreFloors(), Fixed(scalars=[0.99, 1.0, 0.98])
    returns(Fixed(scalars=[0.0, 0.0, 1.0]), floors=floors, score_objective="log_mean")
    (resumed := reinforce.ScoreFloors()).load_state_dict(floors.state_dict())
    assert_close(returns(good, floors=resumed, score_objective="log_mean")[3], 0.01 / 0.99)
    assert_close(returns(good, score_objective="log_mean")[3], 1.0)
