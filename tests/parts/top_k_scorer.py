"""A scorer that keeps only a model's k best advantages at each state, as a served model would give them."""

import torch

from trl_induced_reward import Scorer, Signals


class TopKScorer(Scorer):
    likelihood_weight = 1.0

    def __init__(self, model, k):
        self.model, self.k, self.state_width = model, k, 2 * k

    @torch.no_grad()
    def signals(self, rollouts):
        rows = [rollout.tokens for rollout in rollouts]
        logits = [self.model(torch.tensor([p + c[:-1]])).logits[0, len(p) - 1 :] for p, c in rows]
        best, ids = torch.cat(logits).topk(self.k)
        best = best - best[:, :1]

        def alternatives(states, log_probs):  # any other token gets the k-th's advantage
            return best[states, -1:].expand_as(log_probs).scatter(-1, ids[states], best[states])

        drawn = torch.tensor([token for row in rows for token in row.completion])
        taken = best.where(ids == drawn[:, None], best[:, -1:]).amax(-1)
        scores = torch.stack([row.sum() for row in taken.split([len(row.completion) for row in rows])])
        return Signals(scores, alternatives=alternatives, taken=taken)
