"""GRPO with credit for each token."""

from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer

from ..functional import discounted_returns
from ..models.encoding import Encoder
from ..rewards.alignment import align
from ..rewards.base import TokenCredit, is_dense, name_of
from ..rewards.calling import call_dense, reference_columns
from ..rewards.mixture import listed
from ..text import plain
from .core import trl_internals  # noqa: F401  (checks TRL's version: this class overrides GRPO's private methods)

_MAX_SHIFT = 10.0


class _Recorded:
    """Gives GRPO a dense reward's scores, and keeps the credit that they came from."""

    def __init__(self, reward: Any) -> None:
        self.__name__, self._reward = name_of(reward), reward
        self.rows: list[TokenCredit] = []
        self.keywords: dict[str, Any] = {}  # ours, beside TRL's

    def __call__(self, **call: Any) -> list[float]:
        self.rows = call_dense(self.__name__, self._reward, [self.keywords | call])
        return [row.score for row in self.rows]


class DenseGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer`, with its arguments and its config, in which a token answers only for what comes after it.

    A token's advantage is its reward-to-go less the group's mean at that position, scaled as GRPO scales. At the first
    token that is GRPO's advantage, and with only scalar rewards it is GRPO's at every token.
    """

    def __init__(self, model: Any, reward_funcs: Any = None, *args: Any, **kwargs: Any) -> None:
        given = [] if reward_funcs is None else listed(reward_funcs)
        rewards = [_Recorded(reward) if is_dense(reward) else reward for reward in given]
        super().__init__(model, rewards, *args, **kwargs)
        self._dense = {index: reward for index, reward in enumerate(rewards) if isinstance(reward, _Recorded)}
        if self._dense and self.multi_objective_aggregation != "sum_then_normalize":
            raise ValueError("Dense rewards need multi_objective_aggregation='sum_then_normalize'.")
        self._encoder = Encoder(self.model, self.processing_class)

    def _calculate_rewards(self, inputs: Any, prompts: list, completions: list, completion_ids_list: list) -> Tensor:
        truncated = [self._encoder.is_truncated(ids) for ids in completion_ids_list]
        for reward in self._dense.values():
            reward.keywords = {**reference_columns(inputs), "completion_truncated": truncated}
        self._scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._credits = [torch.zeros(len(ids)) for ids in completion_ids_list]
        for row, ids in enumerate(completion_ids_list if self._dense else []):
            spans = self._encoder.spans(ids, plain(completions[row]))
            for index, reward in self._dense.items():
                aligned = align(reward.rows[row].credits, reward.rows[row].spans, spans)
                self._credits[row] += float(self.reward_weights[index]) * torch.tensor(aligned)
        return self._scores

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        batch = super()._generate_and_score_completions(inputs)
        if self._dense:
            rows, width = batch["completion_ids"].shape
            own = self._earned_before().view(self.accelerator.num_processes, rows, -1)[self.accelerator.process_index]
            own = torch.nn.functional.pad(own, (0, width - own.shape[1]))
            batch["advantages"] = batch["advantages"][:, None] - own.to(batch["advantages"])
        return batch

    def _earned_before(self) -> Tensor:
        """For all processes' rows: the credit before each token, centred on its group and scaled as GRPO scales."""
        group = self.num_generations if self.model.training else self.num_generations_eval
        credits = pad_sequence(gather_object(self._credits), batch_first=True)
        to_go = discounted_returns(credits, 1.0)
        before = (to_go[:, :1] - to_go).unflatten(0, (-1, group))
        before = before - before.mean(1, keepdim=True)
        totals = (self._scores.cpu() * self.reward_weights.cpu()).nansum(1).view(-1, group)
        if self.scale_rewards == "none" or group == 1:
            return before.flatten(0, 1)
        spread = totals.std() if self.scale_rewards == "batch" else totals.std(1)[:, None, None]
        # Samples with equal totals can differ token by token, and GRPO's small constant would blow that up.
        return (before / (spread + 1e-4).maximum(before.abs().amax((1, 2), keepdim=True) / _MAX_SHIFT)).flatten(0, 1)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if inputs["advantages"].ndim == 2:  # GRPO trims each micro-batch, but not these
            inputs = {**inputs, "advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}
        return super()._compute_loss(model, inputs)
