"""The synced trainer's settings that follow from its rewards and its length. docs/teachers.md has the reasons."""

from typing import Any, NamedTuple

from ..rewards.mixture import RewardMixture
from ..text.encoding import Encoder
from ..text.vocabularies import SharedVocabulary
from .synced_config import SyncedReinforceConfig

RATIO_TARGET_KL = 6.0
_SYNCS_IN_A_RUN = 8


class Defaults(NamedTuple):
    name: str
    settings: dict[str, Any]
    longest_lag: int


def defaults_for(rewards: RewardMixture, config: SyncedReinforceConfig, policy: Encoder) -> Defaults:
    if rewards.total("ratio_weight") > 0:
        return Defaults("a ratio reward", {"discount": 0.9}, 2)
    if not (rewards.teacher_weight > 0 and config.exact_term):
        return Defaults("the policy's own reward" if rewards.total("likelihood_weight") else "these rewards", {}, 20)
    forward = config.entropy_coef is None  # an entropy bonus belongs to the reverse KL, so a given one keeps it
    teacher, alone = rewards.teacher(), not rewards.total("gives_scalars")
    # The reverse KL pulls without bound toward a teacher's confident mistake, so no verifier could overrule it.
    symmetric = (
        alone and not policy.is_encoder_decoder and (not teacher or SharedVocabulary.of(teacher.encoder, policy))
    )
    divergence = "symmetric_kl" if symmetric else "forward_kl"
    settings: dict[str, Any] = {"divergence": divergence, "discount": 0.1} if forward else {}
    if alone:
        return Defaults("a teacher", settings | {"num_generations": 1}, 10)
    verified = {"verifier_likelihood": True, "num_generations": 1} if forward else {}
    return Defaults("a teacher and a verifier", settings | verified, 4)


def sync_steps_for(steps: int, longest_lag: int) -> int:
    return min(max(steps // _SYNCS_IN_A_RUN, 2 if steps > 2 else 1), longest_lag)
