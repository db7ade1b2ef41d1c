"""Rewards made of other rewards."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..induced_reward_model import InducedRewardModel
from ..protocols import Text
from ..text.messages import answer, as_messages, request
from ..text.views import TemplateView, WithoutPrompt
from .base import DenseReward, Reward, added_credits, check_rows, is_dense, name_of
from .scoring import Scoring
from .terms import Term, weighted_terms


class WeightedSum(Reward):
    """A weighted sum of dense rewards. The synced trainer gives each part its own baseline."""

    def __init__(self, name: str, terms: list[tuple[float, DenseReward]]) -> None:
        super().__init__(name)
        for _, reward in terms:
            if not is_dense(reward):
                raise ValueError(f"{name_of(reward)} is not a dense reward. Weight it with reward_weights instead.")
        self._terms = terms

    def score(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        """The weighted rewards of the parts that judge each row, each on its own spans."""
        weights = [weight for weight, _ in self._terms]
        rows = zip(*(reward.score(prompts, completions, **columns) for _, reward in self._terms), strict=True)
        return [added_credits(zip(weights, parts, strict=True)) for parts in rows]

    def as_terms(self, name: str, scoring: Scoring) -> list[Term]:
        return weighted_terms(name, self._terms, scoring)


class AverageReward(WeightedSum):
    """The mean of several dense rewards, which may have different tokenizers.

    Args:
        rewards: The rewards to average.
    """

    def __init__(self, rewards: Sequence[DenseReward]) -> None:
        if not rewards:
            raise ValueError("AverageReward needs at least one reward.")
        super().__init__("average", [(1 / len(rewards), reward) for reward in rewards])

    def _parts(self) -> Sequence[Any]:
        return [reward for _, reward in self._terms]

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        return cls(parts)


class ContrastReward(WeightedSum):
    """Rewards what one model likes more than another does. It is `reward − weight × baseline`.

    Args:
        reward: The model to follow.
        baseline: The model to move away from. By default the same model without the prompt or any earlier turn, which
            penalises completions that would suit any prompt.
        weight: How much of the baseline to subtract. Near 1, tokens that both models find unlikely are no longer
            penalised.
    """

    _read_only = ("weight",)

    def __init__(self, reward: DenseReward, baseline: DenseReward | None = None, weight: float = 0.5) -> None:
        self._given = [reward] if baseline is None else [reward, baseline]
        self.weight, self._keeps_turns = weight, False
        if baseline is None:
            if not isinstance(reward, InducedRewardModel):
                raise ValueError("Only an InducedRewardModel can be contrasted with itself. Pass a baseline.")
            baseline = reward.variant(WithoutPrompt)
        super().__init__("contrast", [(1.0, reward), (-weight, baseline)])

    def _parts(self) -> Sequence[Any]:
        return self._given

    def _settings(self) -> dict[str, Any]:
        return {"weight": self.weight, "keeps_turns": self._keeps_turns}

    @classmethod
    def _restore(cls, folder: Path, parts: list[Any], settings: dict[str, Any], **kwargs: Any) -> Reward:
        if not settings.get("keeps_turns"):
            return cls(parts[0], *parts[1:], weight=settings["weight"])  # type: ignore[misc]
        # Format 1 emptied only the last message, and a saved reward gives the scores that it gave.
        baseline = parts[0].variant(lambda _: TemplateView("", parts[0].system_prompt))
        reward = cls(parts[0], baseline, settings["weight"])
        reward._given, reward._keeps_turns = parts, True
        return reward


class ReverseReward(Reward):
    """Scores how well the completion predicts the prompt. Generic replies score low, and a copied prompt scores best.

    Args:
        reward: A reward for the opposite direction. In its template, `{prompt}` is the completion.
    """

    def __init__(self, reward: InducedRewardModel) -> None:
        super().__init__("reverse")
        self.reward = reward

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[float]:
        check_rows(prompts, completions)
        swapped = [
            answer(completion) if isinstance(prompt, str) else as_messages(answer(completion))
            for prompt, completion in zip(prompts, completions, strict=True)
        ]
        asked = [request(prompt) for prompt in prompts]
        others = {
            k: v for k, v in columns.items() if k not in ("completion_ids", "completion_mask", "completion_truncated")
        }
        return self.reward(swapped, asked, **others)

    def _parts(self) -> Sequence[Any]:
        return [self.reward]


class SparseReward(Reward):
    """Adds up a dense reward, and gives the total as one score for the completion.

    Args:
        reward: The dense reward. Give an induced one `reduction="sum"` to keep the total of its advantages.
    """

    def __init__(self, reward: DenseReward) -> None:
        super().__init__(f"sparse_{name_of(reward)}")
        self.reward = reward

    def __call__(self, prompts: Sequence[Text], completions: Sequence[Text], **columns: Any) -> list[Any]:
        return [None if row is None else row.score for row in self.reward.score(prompts, completions, **columns)]

    def _parts(self) -> Sequence[Any]:
        return [self.reward]
