"""GRPO with a reward for each token."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOTrainer

from .. import trl_internals  # noqa: F401  (checks TRL's version: this class overrides GRPO's private methods)
from ..callbacks.guard import CollapseGuard, Outputs
from ..models.loading import drop_default_kernels, loading_without_kernels
from ..models.saving import keep_base
from ..protocols import Span
from ..rewards.adapters.alignment import align
from ..rewards.adapters.calling import call_dense, reference_columns
from ..rewards.adapters.samples import own_turns, trainer_settings, turn_spans, with_tags
from ..rewards.base import Reward, TokenCredit, is_dense, name_of
from ..rewards.judges.classifier import ClassifierReward
from ..rewards.mixture import listed
from ..text.chat_settings import POLICY_SETTINGS, chat_settings, settings_for
from ..text.encoding import Encoder
from ..text.messages import answer, request

_MAX_SHIFT = 10.0  # the most that a token's scaled advantage may differ from its completion's advantage
_EPSILON = 1e-4  # GRPO adds it to a standard deviation

# Some values of these GRPO options would lose each token's own advantage. Each has a test for the values that keep
# it, and the value to suggest.
_LOSS_OPTIONS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "multi_objective_aggregation": (lambda value: value == "sum_then_normalize", "'sum_then_normalize'"),
    "importance_sampling_level": (lambda value: value == "token", "'token'"),
    "loss_type": (lambda value: value not in ("luspo", "vespo"), "another loss, such as 'dapo'"),
    "use_liger_kernel": (lambda value: not (value and hasattr(GRPOTrainer, "compute_liger_loss")), "False"),
    "off_policy_mask_threshold": (lambda value: value is None, "None"),
}


class _Recorded:
    """Calls a reward with this package's extra keywords, and remembers a dense reward's per-token rewards."""

    def __init__(self, reward: Any) -> None:
        self.__name__, self._reward, self.is_dense = name_of(reward), reward, is_dense(reward)
        self.rows: list[TokenCredit | None] = []
        self.keywords: dict[str, Any] = {}

    def __call__(self, **call: Any) -> list[float | None]:
        if not self.is_dense:
            return self._reward(**self.keywords | call)
        self.rows = call_dense(self.__name__, self._reward, [self.keywords | call])
        return [None if row is None else row.score for row in self.rows]


def _with_classifiers(rewards: list[Any], tokenizers: Any, config: Any) -> list[Any]:
    """Wraps classifiers in `ClassifierReward`. GRPO would read only the first label, without special tokens."""
    tokenizers = [None] * len(rewards) if tokenizers is None else listed(tokenizers)
    if len(tokenizers) != len(rewards):
        raise ValueError(f"There are {len(rewards)} rewards and {len(tokenizers)} reward_processing_classes.")
    given = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
    given |= getattr(config, "model_init_kwargs", None) or {}
    loading: dict[str, Any] = {name: given[name] for name in ("dtype", "token", "trust_remote_code") if name in given}
    return [
        ClassifierReward(reward, tokenizer, **loading) if isinstance(reward, str | nn.Module) else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]


def _require_trainable(model: nn.Module) -> None:
    """GRPO adds an adapter named "ref" as its reference model and leaves it trainable, so that one is ignored."""
    if not any(weight.requires_grad and ".ref." not in name for name, weight in model.named_parameters()):
        raise ValueError("No weight of the model requires a gradient. Load an adapter with is_trainable=True.")


def _on_tokens(credit: TokenCredit | None, spans: list[Span]) -> Tensor:
    """A reward for each of the policy's tokens.

    Rewards that already have these spans are kept as they are, because reasoning and tool calls have no text to align
    by. Other rewards are aligned through the characters.
    """
    if credit is None:
        return torch.zeros(len(spans))
    total, start = torch.zeros(len(spans)), 0
    while credit.spans[start : start + len(spans)] == spans:  # a sum of rewards lists its terms one after another
        total += torch.tensor(credit.credits[start : start + len(spans)])
        start += len(spans)
    return total + torch.tensor(align(credit.credits[start:], credit.spans[start:], spans))


def _std(values: Tensor) -> Tensor:
    """Each row's sample standard deviation, leaving out NaN. It is 0 for fewer than two values."""
    squares = (values - values.nanmean(1, keepdim=True)).square().nansum(1)
    return (squares / ((~values.isnan()).sum(1) - 1).clamp(min=1)).sqrt()


class DenseGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer` with an advantage for each token. It takes the same arguments and the same config.

    A token's advantage is the sum of the rewards from that token on, minus the group's mean at that position, scaled as
    GRPO scales it. The first token gets GRPO's advantage. Without a dense reward, every token does.
    """

    chat_template_kwargs: dict[str, Any]
    tools: Any

    def __init__(self, model: Any, reward_funcs: Any = None, *args: Any, **kwargs: Any) -> None:
        arguments = inspect.signature(GRPOTrainer.__init__).bind(self, model, reward_funcs, *args, **kwargs).arguments
        if isinstance(model, nn.Module) and arguments.get("peft_config") is None:
            _require_trainable(model)
        given = [] if reward_funcs is None else listed(reward_funcs)
        given = _with_classifiers(given, arguments.get("reward_processing_classes"), arguments.get("args"))
        rewards = [_Recorded(reward) if is_dense(reward) or isinstance(reward, Reward) else reward for reward in given]
        if isinstance(model, nn.Module):
            drop_default_kernels(model)
        with loading_without_kernels(getattr(arguments.get("args"), "model_init_kwargs", None) or {}):
            super().__init__(model, rewards, *args, **kwargs)
        _require_trainable(self.model)
        for reward in given:
            if isinstance(reward, ClassifierReward):
                reward.device = reward.device or self.accelerator.device
        self._recorded = {index: reward for index, reward in enumerate(rewards) if isinstance(reward, _Recorded)}
        self._dense = {index: reward for index, reward in self._recorded.items() if reward.is_dense}
        for name, (keeps, instead) in _LOSS_OPTIONS.items() if self._dense else ():
            if not keeps(value := getattr(self.args, name, None)):
                raise ValueError(f"{name}={value!r} needs one advantage for a whole completion. Use {instead}.")
        self._encoder = Encoder(self.model, self.processing_class)
        by_name = isinstance(model, str) and not (self.args.model_init_kwargs or {}).get("revision")
        keep_base(self.model, self.args.output_dir, self.processing_class, by_name, self.args.should_save)
        self._has_environments = getattr(self, "environment_factories", None) is not None
        self.guard = CollapseGuard("Lower learning_rate, raise beta, or add a reward that penalises this")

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
        completions = [
            with_tags(self._encoder, *sample) for sample in zip(completions, completion_ids_list, strict=True)
        ]
        truncated = [self._encoder.is_truncated(ids) for ids in completion_ids_list]
        if self.model.training:  # the guard reads one sample for each prompt
            samples = gather_object(list(zip(map(request, prompts), map(answer, completions), truncated, strict=True)))
            self.guard.check(self.state.global_step, Outputs.of_samples(samples[:: self.num_generations]))
        settings = [trainer_settings(self)] * len(prompts)
        if self._has_environments:
            settings = [settings[0] | chat_settings(None, self._env_tools[name]) for name in self._batch_environments]
        ours = {"completion_truncated": truncated, "completion_mask": self._own_tokens, POLICY_SETTINGS: settings}
        for reward in self._recorded.values():
            reward.keywords = reference_columns(inputs) | ours
        self._scores = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self._token_rewards = [torch.zeros(len(ids), len(self.reward_funcs)) for ids in completion_ids_list]
        for row, ids in enumerate(completion_ids_list if self._dense else []):
            mask = self._own_tokens[row] or [1] * len(ids)
            turns, own = own_turns(ids, mask), torch.tensor(mask).bool()
            spans = turn_spans(self._encoder, turns, completions[row])
            for index, reward in self._dense.items():
                self._token_rewards[row][own, index] = _on_tokens(reward.rows[row], spans)
        return self._scores

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        self._row_settings = [settings_for(row, {}) for row in inputs]
        batch = super()._generate_and_score_completions(inputs)
        unjudged = self._scores.isnan().any() and self.args.multi_objective_aggregation == "sum_then_normalize"
        if self._dense or unjudged:
            rows, width = batch["completion_ids"].shape
            own = self._advantages().view(self.accelerator.num_processes, rows, -1)[self.accelerator.process_index]
            own = torch.nn.functional.pad(own, (0, width - own.shape[1])) if self._dense else own[:, 0]
            batch["advantages"] = own.to(batch["advantages"])
        return batch

    def _advantages(self) -> Tensor:
        """The advantages of all processes' rows, with the shape `[groups, generations, tokens]`.

        Each reward is centred on the rows of the group that it judged. A row for which it returned None gets no
        advantage from it, whereas GRPO would count that row's reward as 0.
        """
        group = self.num_generations if self.model.training else self.num_generations_eval
        weights, scores = self.reward_weights.cpu(), self._scores.cpu().unflatten(0, (-1, group))
        judged = ~scores.isnan()  # [groups, generations, rewards]
        filled = scores.where(judged, scores.nanmean(1, keepdim=True)).nan_to_num()
        totals = (filled @ weights).where(judged.any(-1), torch.nan)
        advantages = (totals - totals.nanmean(1, keepdim=True)).nan_to_num()[:, :, None]

        # A token gets no credit for the rewards of the tokens before it.
        rewards = pad_sequence(gather_object(self._token_rewards), batch_first=True).unflatten(0, (-1, group))
        earned = (rewards.cumsum(2) - rewards).where(judged[:, :, None], torch.nan)
        earned = (earned - earned.nanmean(1, keepdim=True)).nan_to_num() @ weights
        if self.scale_rewards == "none" or group == 1:
            return advantages - earned
        spread = _std(totals.view(1, -1) if self.scale_rewards == "batch" else totals)[:, None, None] + _EPSILON
        # Samples with equal totals can differ token by token, and dividing by `_EPSILON` would blow that up.
        return advantages / spread - earned / spread.maximum(earned.abs().amax((1, 2), keepdim=True) / _MAX_SHIFT)

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Tensor:
        if inputs["advantages"].ndim == 2:  # GRPO trims a micro-batch's padding, but not from the advantages
            inputs = {**inputs, "advantages": inputs["advantages"][:, : inputs["completion_ids"].shape[1]]}
        return super()._compute_loss(model, inputs)
