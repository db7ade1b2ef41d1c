"""The synced trainer's update. `with_returns` centres and adds the rewards, and `reinforce_loss` gives the loss."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor

from .. import functional
from ..compute.language_model import LanguageModel
from ..compute.statistics import completion_tokens
from ..devices import to_device
from ..protocols import Chunk, Controller, FullVocabulary, Rollout, Share, Signals
from ..rewards.kl import KL_PENALTY
from ..rewards.mixture import RewardMixture
from ..rollouts.batch import Batch

# In a row without a teacher, the forward KL is penalised too, with this share of beta. Unlike the reverse KL, it keeps
# its gradient when the policy has become certain.
FORWARD_KL_SHARE = 0.5


class ScoreFloors:
    """The lowest lower quartile that each term's scores have had in a step. A few outliers do not move a quartile.

    Once all samples score well, their small differences must not be magnified to the size of the whole gain.
    """

    stored_as = "ScoreFloors"

    def __init__(self) -> None:
        self._floors: dict[str, float] = {}

    def height(self, key: str, scores: Tensor) -> float:
        """How far the mean of this step's scores is above the floor. NaN is ignored."""
        if not len(known := scores[~scores.isnan()]):
            return 0.0
        quartile = float(known.quantile(0.25, interpolation="lower"))
        self._floors[key] = min(self._floors.get(key, quartile), quartile)
        return float(known.mean()) - self._floors[key]

    def state_dict(self) -> dict[str, Any]:
        return dict(self._floors)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._floors = dict(state)


class _Step:
    """This process's rollouts in an optimizer step. Baselines come from the rollouts of all processes."""

    def __init__(self, rollouts: Sequence[Rollout], args: Any) -> None:
        self.lengths = torch.tensor([len(rollout.tokens.completion) for rollout in rollouts])
        self.trained = torch.tensor([not (args.mask_truncated_completions and r.truncated) for r in rollouts])
        self._args, self._centres = args, args.baseline == "centred"

    def per_token(self, per_row: Any) -> Tensor:
        return torch.as_tensor(per_row).repeat_interleave(self.lengths)

    def per_row(self, per_token: Tensor) -> Tensor:
        return torch.segment_reduce(per_token.double(), "sum", lengths=self.lengths)

    def everyones(self, per_row: Tensor) -> Tensor:
        """`[prompts, samples]` over all processes, with NaN for a row that is not trained on."""
        values = gather_object(per_row.where(self.trained, torch.nan).tolist())
        return torch.tensor(values, dtype=torch.float64).view(-1, self._args.num_generations)

    def own(self, everyones: Tensor) -> Tensor:
        return everyones.flatten()[self._args.own_places]

    def centred(self, rewards: Tensor) -> Tensor:
        """Each token's reward minus the mean over the judged tokens. A token that was not judged gets 0."""
        judged = self.per_token(self.trained) & ~rewards.isnan()
        if self._centres:
            sums = gather_object([[rewards[judged].double().sum().item(), int(judged.sum())]])
            total, count = torch.tensor(sums, dtype=torch.float64).sum(0)
            rewards = rewards - total / count.clamp(min=1)
        return rewards.where(judged, 0.0)

    def baselined(self, scalars: Tensor, earned: Tensor | None) -> Tensor:
        """For each token, its completion's scalar minus a baseline. A row that was not judged gets 0."""
        if not self._centres:
            return self.per_token(scalars.where(self.trained, 0.0).nan_to_num())
        returns = self.per_token(self.own(functional.baselined_scores(self.everyones(scalars))))
        if earned is None:
            return returns
        return returns.where(earned.isnan(), (self.per_token(scalars) - earned).nan_to_num())

    def spread(self, scalars: Tensor, sampled: Tensor, earned: Tensor, height: Callable[[Tensor], float]) -> Tensor:
        """For each row, the scale of a term's rewards. It is 0 where the term judged none of the prompt's samples."""
        parts = torch.stack([scalars, self.per_row(sampled)])
        totals = self.everyones(parts.nansum(0).masked_fill(parts.isnan().all(0), torch.nan))
        # Large token rewards that cancel within each completion must not be divided by a unit near 0.
        within = torch.cat([sampled, self.per_token(scalars) - earned])
        least = max(gather_object([within.nan_to_num().abs().max().item()])) / totals.numel()
        judged = ~totals.isnan().all(-1, keepdim=True)
        return self.own(judged.expand_as(totals)) * functional.score_spread(totals).clamp(
            min=max(least, height(totals))
        )


def with_returns(
    rollouts: Sequence[Rollout],
    signals: Mapping[str, Signals],
    rewards: RewardMixture,
    weights: Mapping[str, float],
    floors: ScoreFloors,
    args: Any,
) -> Batch:
    """The step's batch. Each term is centred on the rows that it judges, over all processes, and the terms are added.

    Every process must call it. `weights` has this step's weight for each reward, and for the KL penalty.
    """
    step, rows = _Step(rollouts, args), [rewards.of(rollout.row) for rollout in rollouts]
    behavior = torch.cat([rollout.log_probs for rollout in rollouts])
    taught = torch.tensor([rewards.is_taught(row) for row in rows])
    # A language model's rewards are in nats. Other scores have no natural unit, so a row that has only such scores is
    # divided by their spread.
    rescaled = torch.tensor([not (row.has_model or row.ratio_weight) for row in rows])
    rescaled &= args.score_objective == "log_mean"
    most = max(row.likelihood_weight for row in rewards.possible)
    alpha = args.entropy_coef * step.per_token([row.likelihood_weight / most if most else 1.0 for row in rows])

    outcomes, sampled, taken = torch.zeros(3, len(behavior), dtype=torch.float64)
    unit, tables = torch.zeros(len(rows), dtype=torch.float64), list[Share]()
    for term in rewards.terms:
        own, weight = signals[term.key], weights[term.name] * term.weight
        scalars, dense = _or_nan(own.scalars, len(rows)), _or_nan(own.sampled, len(behavior))
        if args.verifier_likelihood and rewards.is_verifier(term):
            verdicts = functional.verdict_returns(scalars / args.reward_scale, step.per_row(behavior))
            outcomes += weight * args.reward_scale * step.per_token(verdicts * taught)
            scalars = scalars.masked_fill(taught, torch.nan)
        outcomes += weight * step.baselined(scalars, own.earned)
        sampled += weight * step.centred(dense)
        if args.score_objective == "log_mean":  # with the weight as given, so that a controller's changes still count
            earned = _or_nan(own.earned, len(behavior))
            scalars, dense, earned = (rewards.weight_of(term) * each for each in (scalars, dense, earned))
            unit += step.spread(scalars, dense, earned, partial(floors.height, term.key))
        taken += weight * _or_nan(own.taken, len(behavior)).nan_to_num()
        alpha += weight * own.entropy_coef * step.per_token([term in row.terms for row in rows])
        tables += own.full_vocabulary.scaled(weight).shares if own.full_vocabulary else ()
    units = step.per_token(unit.where(rescaled & (unit > 0), 1.0))
    outcomes, sampled = outcomes / units, sampled / units
    is_rewarded = bool(tables or outcomes.any() or sampled.any() or alpha.any())

    # The KL penalty is the reward β · (log π_initial − log π). Its second half is more entropy bonus.
    penalty, beta = signals.get(KL_PENALTY, Signals()), weights.get(KL_PENALTY, 0.0)
    initial = _or_nan(penalty.taken, len(behavior))
    betas = beta * ~initial.isnan()
    carried = taken - alpha * behavior
    if args.exact_term:
        is_rescaled, penalties = step.per_token(rescaled), (beta * (initial - behavior)).nan_to_num()
        carried += penalties * ~is_rescaled
        # In a row without a teacher the later penalties are summed before they are centred, so length has a cost.
        later = functional.token_returns(0 * penalties, penalties, 0 * penalties, step.lengths, args.discount)
        outcomes += step.centred(later.where(is_rescaled, torch.nan))
        alpha = alpha + betas
    elif rewards.penalty:
        sampled += beta * step.centred(initial - behavior)
    diverges = step.per_token(taught) & (alpha > 0) & (args.exact_term and args.divergence != "reverse_kl")
    carried = carried.where(~diverges, carried.clamp(-alpha, alpha))  # as these divergences bound a state's gradient
    models = [[term for term in row.terms if term.scorer.likelihood_weight] for row in [*rows, *rewards.possible]]
    for same in dict.fromkeys(map(tuple, models[len(rows) :])):  # rows with the same language models share a baseline
        mask = step.per_token([tuple(own) == same for own in models[: len(rows)]])
        carried = carried.where(~mask, step.centred(carried.where(mask, torch.nan)))

    return Batch(
        rows=[rollout.tokens for rollout in rollouts],
        weights=functional.token_returns(sampled, carried, outcomes, step.lengths, args.discount).float(),
        counts=(step.trained * (step.lengths if args.loss_normalization == "tokens" else 1)).tolist(),
        behavior_log_probs=behavior,
        full_vocabulary=FullVocabulary(tuple(tables)) if tables else None,
        entropy_coefs=alpha.float(),
        uses_divergence=diverges,
        initial=penalty.full_vocabulary,
        initial_log_probs=initial.float() if rewards.penalty else None,
        beta=beta,
        forward_betas=(FORWARD_KL_SHARE * betas * step.per_token(rescaled)).float() if rescaled.any() else None,
        is_rewarded=is_rewarded,
        rollouts=rollouts,
    )


def _or_nan(rewards: Tensor | None, size: int) -> Tensor:
    return torch.full((size,), torch.nan, dtype=torch.float64) if rewards is None else rewards.double()


def reinforce_loss(
    policy: LanguageModel, batch: Batch, args: Any, controllers: Sequence[Controller] = ()
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss summed over the batch's trained tokens, and the metrics of those tokens."""
    assert batch.behavior_log_probs is not None and batch.entropy_coefs is not None
    assert batch.uses_divergence is not None
    device, rows = policy.device, [row for row, count in enumerate(batch.counts) if count]
    kept = batch.positions(rows)
    kept_on_device = to_device(kept, device)
    tokens = completion_tokens(batch.rows, device)[kept_on_device]
    initial = torch.full_like(batch.weights, torch.nan) if batch.initial_log_probs is None else batch.initial_log_probs
    per_token = [batch.behavior_log_probs, batch.weights, batch.entropy_coefs, batch.uses_divergence, initial]
    per_token.append(torch.zeros_like(batch.weights) if batch.forward_betas is None else batch.forward_betas)
    behavior, returns, alpha, diverges, initial, forward_betas = to_device(torch.stack(per_token)[:, kept], device)
    largest_alpha, has_alpha = float(batch.entropy_coefs.max()), bool(batch.entropy_coefs.any())
    divergence = args.divergence if batch.uses_divergence.any() else "reverse_kl"
    is_mixed = divergence != "reverse_kl" and not batch.uses_divergence.all()
    rollouts = [batch.rollouts[row] for row in rows] if batch.rollouts else []
    states = [(rollout, t) for rollout in rollouts for t in range(len(rollout.tokens.completion))]
    metrics: dict[str, Tensor] = defaultdict(lambda: torch.empty_like(returns))

    @torch.no_grad()
    def advantages_at(c: slice, log_probs: Tensor, initials: Tensor | None) -> Tensor | None:
        """`A(s, ·)` with the KL penalty, as the controllers shape it. None stands for 0 everywhere."""
        chunk, zero = Chunk(states[c], log_probs, largest_alpha), log_probs.new_zeros(()).expand_as(log_probs)
        advantages = batch.full_vocabulary(kept[c], log_probs) if batch.full_vocabulary else zero
        if initials is not None:
            metrics["kl"][c] = functional.kl_divergence(log_probs, initials).masked_fill(initial[c].isnan(), torch.nan)
            advantages = advantages.add(initials, alpha=batch.beta)
        elif batch.initial_log_probs is not None:
            own = functional.pick(log_probs, tokens[c])
            metrics["kl"][c] = functional.importance_ratios(own, behavior[c]) * (own - initial[c])
        for controller in controllers:
            for name, values in controller.measure(advantages, chunk).items():
                metrics[name][c] = values
        for controller in controllers:
            advantages = controller.shape(advantages, chunk)
        return None if advantages is zero and not has_alpha else advantages

    def chunk_loss(logits: Tensor, c: slice) -> Tensor:
        log_probs = (logits if args.temperature == 1 else logits / args.temperature).log_softmax(-1)
        with torch.no_grad():
            initials = batch.initial(kept[c], log_probs.detach()) if batch.initial else None
        advantages, chosen = advantages_at(c, log_probs.detach(), initials), diverges[c] > 0 if is_mixed else None
        objective, logged = functional.reinforce_objective(
            log_probs,
            tokens[c],
            behavior[c],
            returns[c],
            advantages,
            alpha[c, None],
            args.ratio_cap,
            divergence,
            chosen,
        )
        if initials is not None and batch.forward_betas is not None:
            objective = objective + forward_betas[c] * torch.linalg.vecdot(initials.exp(), log_probs)
        for name, values in logged.items():
            metrics[name][c] = values
        return -objective.sum()

    loss = policy.loss(batch.rows, chunk_loss, kept_on_device)
    if "kl" in metrics and rows:
        by_row = metrics["kl"].split([len(batch.rows[row].completion) for row in rows])
        metrics["kl/completion"] = torch.nn.utils.rnn.pad_sequence(list(by_row)).sum(0)
    return loss, metrics
