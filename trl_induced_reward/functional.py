"""The mathematics, as pure functions of tensors. Equation numbers are those of Hao (2023)."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_RATIO = 20.0
MAX_ODDS = 5.0
LEAST_LOG_PROB = -20.0  # the floor for a token to which a teacher gives no probability


def induced_rewards(taken_logits: Tensor, values: Tensor) -> Tensor:
    """Equation 3.12 along the last axis: `r_t = f(s_t, a_t) − V(s_{t+1})`, with `V = 0` after the last token."""
    return taken_logits - F.pad(values[..., 1:], (0, 1))


def discounted_returns(credits: Tensor, discount: float) -> Tensor:
    """`G_t = c_t + γ · G_{t+1}` along the last axis. Each round doubles the number of tokens summed."""
    returns, reach = credits, 1
    while reach < credits.shape[-1]:
        returns = returns + discount**reach * F.pad(returns[..., reach:], (0, reach))
        reach *= 2
    return returns


def baselined_scores(scores: Tensor) -> Tensor:
    """Scores `[prompts, samples]` minus the mean of the prompt's other samples, or of the batch if there are none.

    NaN marks a row without a score: it enters no baseline and comes out as 0.
    """
    scored, scores = ~scores.isnan(), scores - scores.nanmedian()  # so that equal scores give exactly 0
    others = scored.sum(-1, keepdim=True) - 1
    leave_one_out = (scores.nansum(-1, keepdim=True) - scores) / others.clamp(min=1)
    return (scores - leave_one_out.where(others > 0, scores.nanmean())).where(scored, 0.0)


def score_spread(scores: Tensor) -> Tensor:
    """How far the scores that are below the mean fall short of it, on average. NaN is ignored.

    For scores of 0 and 1 this is the pass rate `p`, so dividing the advantages by it gives the gradient of `log p`. For
    any scores it follows their scale and ignores their offset. Differences as small as rounding errors do not count.
    """
    known = scores[~scores.isnan()]
    shortfalls = known.mean() - known
    spread = shortfalls[shortfalls > 0].mean().nan_to_num()
    return spread.maximum(1e-9 * known.abs().mean().nan_to_num())


def verdict_returns(verdicts: Tensor, log_probs: Tensor) -> Tensor:
    """Returns with the gradient of `log p` for a completion that passed, and of `log(1 − p)` for one that failed.

    A baseline would push down every token of a failure. These returns leave an unlikely failure alone, and push hard
    on one that the policy is sure of, such as a mistake learned from its teacher. NaN means that there is no verdict.
    """
    odds = (1 / (-log_probs).expm1().abs()).clamp(max=MAX_ODDS)
    return (verdicts - (1 - verdicts) * odds).nan_to_num().float()


def importance_ratios(log_probs: Tensor, behavior_log_probs: Tensor) -> Tensor:
    """`ρ_t = π(a_t | s_t) / b(a_t | s_t)` for each token alone, finite and without gradient."""
    return (log_probs.detach() - behavior_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def effective_sample_size(mean_ratio: float, mean_squared_ratio: float) -> float:
    """The effective sample size as a share of the tokens. It is 1 when all importance ratios are equal."""
    return mean_ratio**2 / mean_squared_ratio


def pick(per_vocabulary: Tensor, tokens: Tensor) -> Tensor:
    """Each token's own entry: `[tokens, vocabulary]` to `[tokens]`."""
    return per_vocabulary.gather(-1, tokens.unsqueeze(-1)).squeeze(-1)


def with_tail(log_probs: Tensor, ids: Tensor, known: Tensor) -> Tensor:
    """Extend a teacher's `[states, k]` log-probabilities of `ids` to the whole vocabulary. Ids may repeat.

    The other tokens share the remaining probability in the policy's proportions, so training changes only their total.
    """
    return filled(torch.full_like(log_probs, -torch.inf).scatter_(-1, ids, known.clamp(min=LEAST_LOG_PROB)), log_probs)


def filled(listed: Tensor, log_probs: Tensor) -> Tensor:
    """Replace each −inf in `listed`. Those tokens share the remaining probability in proportion to `log_probs`."""
    known, left = listed > -torch.inf, (1 - listed.exp().sum(-1, keepdim=True)).clamp(min=1e-6)
    return listed.where(
        known, log_probs.masked_fill(known, torch.finfo(log_probs.dtype).min).log_softmax(-1) + left.log()
    )


def weighted_likelihood(logits: Tensor, tokens: Tensor, weights: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """`w_t · log π(a_t | s_t)`, which teacher forcing, self-training and GOLD maximise."""
    return -weights * F.cross_entropy(logits, tokens, reduction="none", label_smoothing=label_smoothing)


def token_returns(
    sampled: Tensor,  # [tokens], rewards that are known only for the sampled tokens
    exact: Tensor,  # [tokens], `A − α · log b` of the sampled tokens
    outcomes: Tensor,  # [tokens], each one's advantage from the rewards of its whole completion
    lengths: Tensor,  # [rows]
    discount: float,
) -> Tensor:
    """`G_t` of the sampled term: a token's own `sampled` reward, the later tokens' rewards, and its outcome.

    A token's own `exact` reward is left out, because `exact_term` covers it. The rewards of later tokens include the
    entropy bonus. Otherwise the return would favour predictable continuations, such as copies and loops.
    """
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    padded = sampled.new_zeros(mask.shape).masked_scatter_(mask, (sampled + exact).to(sampled))
    return discounted_returns(padded, discount)[mask] + outcomes - exact


def sampled_term(taken_log_probs: Tensor, ratios: Tensor, returns: Tensor, ratio_cap: float | None) -> Tensor:
    """`min(ρ_t, c) · G_t · log π(a_t | s_t)`. Uncapped and alone, it is Algorithm 1 (equation 3.20)."""
    return (ratios if ratio_cap is None else ratios.clamp(max=ratio_cap)) * returns * taken_log_probs


def exact_term(
    probs: Tensor, log_probs: Tensor, advantages: Tensor, entropy_coef: float | Tensor, divergence: str = "reverse_kl"
) -> Tensor:
    """A term with the gradient of `−α · D(π, q)`, where `q ∝ exp(A / α)` is the best policy at the state.

    For the reverse KL that is `Σ_a π(a | s) · (A(s, a) − α · log π(a | s))`, which is defined at α = 0 too.
    The symmetric KL is the mean of the reverse and the forward. Jensen-Shannon is multiplied by 4, so that all agree
    near `q`. Since `Σ_a π ∇log π = 0`, a logarithm that multiplies `π` needs no gradient. α may be `[tokens, 1]`.
    """
    alpha = entropy_coef if isinstance(entropy_coef, Tensor) else probs.new_full((1, 1), entropy_coef)
    if divergence == "reverse_kl":
        return torch.linalg.vecdot(probs, advantages.addcmul(log_probs.detach(), -alpha))
    if divergence == "symmetric_kl":
        both = (exact_term(probs, log_probs, advantages, alpha, way) for way in ("reverse_kl", "forward_kl"))
        return torch.add(*both) / 2
    best = (advantages / alpha.clamp(min=1e-6)).softmax(-1)
    if divergence == "forward_kl":
        return alpha[:, 0] * torch.linalg.vecdot(best, log_probs)
    middle = best.lerp_(probs.detach(), 0.5).clamp_(min=torch.finfo(best.dtype).tiny)
    return 2 * alpha[:, 0] * torch.linalg.vecdot(probs, middle.log_().sub_(log_probs.detach()))


def reinforce_objective(
    log_probs: Tensor,  # [tokens, vocabulary], the policy's, at the sampling temperature
    tokens: Tensor,  # [tokens], drawn from the behavior policy
    behavior_log_probs: Tensor,  # [tokens]
    returns: Tensor,  # [tokens], from `token_returns`
    advantages: Tensor | None = None,  # [tokens, vocabulary], the immediate reward of every possible token
    entropy_coef: float | Tensor = 0.0,
    ratio_cap: float | None = None,
    divergence: str = "reverse_kl",
    uses_divergence: Tensor | None = None,  # [tokens], False where a token follows the reverse KL instead
) -> tuple[Tensor, dict[str, Tensor]]:
    """The synced trainer's objective at each state that the behavior policy visited, and each state's metrics."""
    taken, probs = pick(log_probs, tokens), log_probs.exp()
    ratios = importance_ratios(taken, behavior_log_probs)
    objective = sampled_term(taken, ratios, returns, ratio_cap)
    if advantages is not None:
        exact = exact_term(probs, log_probs, advantages, entropy_coef, divergence)
        if uses_divergence is not None:
            exact = exact.where(uses_divergence, exact_term(probs, log_probs, advantages, entropy_coef))
        objective = objective + exact
    entropy = -torch.linalg.vecdot(probs.detach(), log_probs.detach())
    return objective, {"ratio": ratios, "ratio/capped": ratios > (ratio_cap or torch.inf), "entropy": entropy}


def kl_divergence(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """`KL(π ‖ other)` at each state, from `[states, vocabulary]` log-probabilities."""
    return torch.linalg.vecdot(log_probs.exp(), log_probs - other_log_probs)


def gold_returns(log_probs: Tensor, reward: str, shift: float, floor: float, window: int | None) -> Tensor:
    """GOLD's `Q_t` for one reference, from the frozen model's `log p` of its tokens.

    A token gets `max(p, floor)` in GOLD-s and `max(log p + shift, floor)` in GOLD-p. `Q_t` sums `window` tokens from
    `t` on, or all that remain. Where the window passes the stop token it counts `p = 1`.
    """
    padded = log_probs if window is None else F.pad(log_probs, (0, window - 1))
    earned = (padded.exp() if reward == "s" else padded + shift).clamp(min=floor)
    return discounted_returns(earned, 1.0) if window is None else earned.unfold(-1, window, 1).sum(-1)


def truncate_distribution(logits: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Logits with −inf outside the `top_k` likeliest tokens, and then outside the smallest set of mass `top_p`."""
    if 0 < top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[..., -1:], -torch.inf)
    if top_p < 1.0:
        probs, order = logits.softmax(-1).sort(descending=True)
        beyond = probs.cumsum(-1) - probs >= top_p
        logits = logits.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    return logits


def draw(logits: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability, by inverting the distribution function at `uniforms`.

    One random number for each token is far cheaper than one for each entry of the vocabulary. It also makes a row's
    sample independent of the batch that the row is in.
    """
    probs = logits.softmax(-1)
    cumulative = probs.cumsum(-1)
    tokens = torch.searchsorted(cumulative, uniforms.unsqueeze(-1) * cumulative[:, -1:], right=True).squeeze(-1)
    tokens = tokens.clamp(max=logits.shape[-1] - 1)
    tokens = tokens.where(pick(probs, tokens) > 0, logits.argmax(-1))  # rounding must not reach an excluded token
    return tokens, pick(probs, tokens).log()
