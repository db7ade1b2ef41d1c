"""What the synced trainer reports. A metric that TRL also logs has TRL's name."""

from collections.abc import Sequence

from torch import Tensor

from ..functional import effective_sample_size
from ..rewards.mixture import RewardMixture
from ..text import plain, printable
from .meter import Meter
from .rollouts import Rollout, RolloutSource
from .trl_internals import print_prompt_completions_sample


def record(meter: Meter, rollouts: Sequence[Rollout], rewards: RewardMixture) -> None:
    meter.add("length", [len(rollout.tokens.completion) for rollout in rollouts])
    meter.add("completions/clipped_ratio", [rollout.truncated for rollout in rollouts])
    meter.add("reward", [rewards.total(rollout.payment) for rollout in rollouts])
    for index, name in enumerate(rewards.names):
        meter.add(f"rewards/{name}", [rollout.payment.scores[index] for rollout in rollouts])


def summarise(values: dict[str, Tensor], ratio_cap: float | None) -> dict[str, float]:
    logs: dict[str, float] = {}
    for name, column in values.items():
        mean, spread = column.mean().item(), column.std().item() if len(column) > 1 else 0.0
        least, most = column.min().item(), column.max().item()
        if name == "length":
            logs |= {"completions/mean_length": mean, "completions/min_length": least, "completions/max_length": most}
        elif name == "ratio":
            logs |= {"ratio/mean": mean, "ratio/min": least, "ratio/max": most}
            logs["ratio/capped"] = 0.0 if ratio_cap is None else (column > ratio_cap).float().mean().item()
            logs["effective_sample_size"] = effective_sample_size(mean, column.double().square().mean().item())
        elif name == "reward":
            logs |= {"reward": mean, "reward_std": spread}
        elif name.startswith("rewards/"):
            logs |= {f"{name}/mean": mean, f"{name}/std": spread}
        else:
            logs[name] = mean
    return logs


def print_completions(rollouts: Sequence[Rollout], source: RolloutSource, step: int) -> None:
    print_prompt_completions_sample(
        [printable(plain(rollout.row["prompt"])) for rollout in rollouts],
        [printable(source.encoder.decode(rollout.tokens.completion)) for rollout in rollouts],
        {name: [rollout.payment.scores[i] for rollout in rollouts] for i, name in enumerate(source.rewards.names)},
        None,
        step,
        extra={name: [printable(str(rollout.extra.get(name))) for rollout in rollouts] for name in rollouts[0].extra},
    )
