"""Rewards induced from a language model's logits, and TRL trainers that learn from them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .data.loading import load_text_dataset
    from .induced_reward_model import InducedRewardModel
    from .protocols import Chunk, Controller, Report, Rollout, Sample, Sampler, Scorer, Signals, View
    from .rewards.base import DenseReward, TokenCredit, load_reward
    from .rewards.combined import AverageReward, ContrastReward, ReverseReward, SparseReward
    from .rewards.fitted.ratio import RatioReward
    from .rewards.judges.classifier import ClassifierReward
    from .rewards.judges.judge import JudgeReward
    from .rewards.judges.reference import ReferenceReward
    from .rewards.judges.regression import RegressionRewardModel
    from .rewards.routed import RoutedReward
    from .rewards.rules import CopyReward, LengthReward, PatternReward, RepetitionReward
    from .rewards.teacher.scored import JudgedCompletion, ScoredCompletion
    from .rewards.teacher.served import ServedRewardModel
    from .synced_reinforce_trainer import SyncedReinforceTrainer
    from .trainers.dense_grpo import DenseGRPOTrainer
    from .trainers.gold import OfflineGOLDConfig, OfflineGOLDTrainer
    from .trainers.induced_reward import InducedRewardConfig, InducedRewardTrainer
    from .trainers.self_training import SelfTrainingConfig, SelfTrainingTrainer
    from .trainers.synced_config import SyncedReinforceConfig
    from .trainers.teacher_forcing import TeacherForcingConfig, TeacherForcingTrainer

__version__ = "0.4.0"

# Imported on first use, because importing torch takes seconds and `induced-reward --help` must not.
_MODULES = {
    "data.loading": ["load_text_dataset"],
    "protocols": ["Chunk", "Controller", "Report", "Rollout", "Sample", "Sampler", "Scorer", "Signals", "View"],
    "rewards.base": ["DenseReward", "TokenCredit", "load_reward"],
    "rewards.combined": ["AverageReward", "ContrastReward", "ReverseReward", "SparseReward"],
    "induced_reward_model": ["InducedRewardModel"],
    "rewards.judges.judge": ["JudgeReward"],
    "rewards.judges.classifier": ["ClassifierReward"],
    "rewards.judges.reference": ["ReferenceReward"],
    "rewards.judges.regression": ["RegressionRewardModel"],
    "rewards.fitted.ratio": ["RatioReward"],
    "rewards.routed": ["RoutedReward"],
    "rewards.rules": ["CopyReward", "LengthReward", "PatternReward", "RepetitionReward"],
    "rewards.teacher.served": ["ServedRewardModel"],
    "rewards.teacher.scored": ["JudgedCompletion", "ScoredCompletion"],
    "trainers.dense_grpo": ["DenseGRPOTrainer"],
    "trainers.gold": ["OfflineGOLDConfig", "OfflineGOLDTrainer"],
    "trainers.induced_reward": ["InducedRewardConfig", "InducedRewardTrainer"],
    "trainers.self_training": ["SelfTrainingConfig", "SelfTrainingTrainer"],
    "synced_reinforce_trainer": ["SyncedReinforceTrainer"],
    "trainers.synced_config": ["SyncedReinforceConfig"],
    "trainers.teacher_forcing": ["TeacherForcingConfig", "TeacherForcingTrainer"],
}
__all__ = sorted(name for names in _MODULES.values() for name in names)


def __getattr__(name: str) -> Any:
    if name == "evaluation":
        return import_module(".evaluation", __name__)
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
