"""GRPO with a reward for each token."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer

from .. import trl_internals  # noqa: F401  (checks TRL's version: this class overrides GRPO's private methods)
from ..callbacks.sample_guard import SampleGuard
from ..functional import discounted_returns
from ..protocols import Span
from ..rewards.adapters.alignment import align
from ..rewards.adapters.calling import call_dense, reference_columns
from ..rewards.adapters.samples import own_turns, trainer_settings, turn_spans
from ..rewards.base import TokenCredit, is_dense, name_of
from ..rewards.judges.classifier import require_classifier
from ..rewards.mixture import listed
from ..text.chat_settings import POLICY_SETTINGS, chat_settings, settings_for
from ..text.encoding import Encoder

_MAX_SHIFT = 10.0

# GRPO's options under which a token's own advantage would be lost: a test of the value, and what to use instead.
_LOSS_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "multi_objective_aggregation": (lambda value: value == "sum_then_normalize", "'sum_then_normalize'"),
    "importance_sampling_level": (lambda value: value == "token", "'token'"),
    "loss_type": (lambda value: value not in ("luspo", "vespo"), "another loss, such as 'dapo'"),
    "use_liger_kernel": (lambda value: not (value and hasattr(GRPOTrainer, "compute_liger_loss")), "False"),
    "off_policy_mask_threshold": (lambda value: value is None, "None"),
}


class _Recorded:
    """Gives GRPO a dense reward's scores, and keeps the credit that they came from."""

    def __init__(self, reward: Any) -> None:
        self.__name__, self._reward = name_of(reward), reward
        self.rows: list[TokenCredit] = []
        self.keywords: dict[str, Any] = {}  # ours, beside TRL's

    def __call__(self, **call: Any) -> list[float]:
        self.rows = call_dense(self.__name__, self._reward, [self.keywords | call])
        return [row.score for row in self.rows]


def _on_tokens(credit: TokenCredit, spans: list[Span]) -> Tensor:
    """Credit for these very tokens stays where it is, since reasoning and tool calls have no characters to go by."""
    total, start = torch.zeros(len(spans)), 0
    while credit.spans[start : start + len(spans)] == spans:  # a sum of rewards lists each term's in turn
        total += torch.tensor(credit.credits[start : start + len(spans)])
        start += len(spans)
    return total + torch.tensor(align(credit.credits[start:], credit.spans[start:], spans))


class DenseGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer`, with its arguments and its config, in which a token answers only for what comes after it.

    A token's advantage is its reward-to-go less the group's mean at that position, scaled as GRPO scales. At the first
    token that is GRPO's advantage, and with only scalar rewards it is GRPO's at every token.
    """

    chat_template_kwargs: dict[str, Any]
    tools: Any

    def __init__(self, model: Any, reward_funcs: Any = None, *args: Any, **kwargs: Any) -> None:
        given = [] if reward_funcs is None else listed(reward_funcs)
        for name in (reward for reward in given if isinstance(reward, str)):
            require_classifier(name)
        rewards = [_Recorded(reward) if is_dense(reward) else reward for reward in given]
        super().__init__(model, rewards, *args, **kwargs)
        self._dense = {index: reward for index, reward in enumerate(rewards) if isinstance(reward, _Recorded)}
        for name, (keeps, instead) in _LOSS_OPTIONS.items() if self._dense else ():
            if not keeps(value := getattr(self.args, name, None)):
                raise ValueError(f"{name}={value!r} needs one advantage for a whole completion. Use {instead}.")
        self._encoder = Encoder(self.model, self.processing_class)
        self._has_environments = getattr(self, "environment_factories", None) is not None
        self._samples = SampleGuard()
        self.guard = self._samples.guard

    def _tokenize_prompts(self, prompts: list) -> Any:
        """GRPO itself ignores the rows' `chat_template_kwargs` and `tools`."""
        if not any(self._row_settings) or self._has_environments:
            return super()._tokenize_prompts(prompts)
        kwargs, tools, ids = self.chat_template_kwargs, self.tools, []
        try:
            for prompt, own in zip(prompts, self._row_settings, strict=True):
                self.chat_template_kwargs = {**kwargs, **{name: own[name] for name in own.keys() - {"tools"}}}
                self.tools = own.get("tools", tools)
                ids += super()._tokenize_prompts([prompt])[0]
        finally:
            self.chat_template_kwargs, self.tools = kwargs, tools
        return ids, None, {}

    def _generate(self, prompts: list) -> Any:
        generated = super()._generate(prompts)
        self._own_tokens = generated[2] or [None] * len(prompts)  # a mask, which leaves out tools' results
        return generated

    def _calculate_rewards(self, inputs: Any, prompts: list, completions: list, completion_ids_list: list) -> Tensor:
        if self.model.training:
            self._samples.read(self.state.global_step, prompts, completions, self.num_generations, self.args.should_log)
        truncated = [self._encoder.is_truncated(ids) for ids in completion_ids_list]
        settings = [trainer_settings(self)] * len(prompts)
        if self._has_environments:
            settings = [settings[0] | chat_settings(None, self._env_tools[name]) for name in self._batch_environments]
        ours = {"completion_truncated": truncated, "completion_mask": self._own_tokens, POLICY_SETTINGS: settings}
        for reward in self._dense.values():
            reward.keywords = reference_columns(inputs) | ours
        self._scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._credits = [torch.zeros(len(ids)) for ids in completion_ids_list]
        for row, ids in enumerate(completion_ids_list if self._dense else []):
            mask = self._own_tokens[row] or [1] * len(ids)
            turns, own = own_turns(ids, mask), torch.tensor(mask).bool()
            spans = turn_spans(self._encoder, turns, completions[row])
            for index, reward in self._dense.items():
                self._credits[row][own] += float(self.reward_weights[index]) * _on_tokens(reward.rows[row], spans)
        return self._scores

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._row_settings = [settings_for(row, {}) for row in inputs]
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
