"""The settings of the synced trainer, and the preset that reproduces the thesis."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from ..models.server import Server
from ..protocols import Decoding
from .config import GuardedConfig, setting

logger = logging.getLogger(__name__)

THESIS: dict[str, Any] = {
    "exact_term": False,
    "entropy_coef": 0.0,
    "discount": 1.0,
    "baseline": "none",
    "ratio_cap": None,
    "reward_scale": 0.01,
    "reward_clip": 1.0,
    "loss_normalization": "sequences",
    "min_effective_sample_size": 0.0,
    "teacher_rows": False,
    "probe_steps": 100,
    "divergence": "reverse_kl",
    "verifier_likelihood": False,
    "score_objective": "mean",
    "beta": 0.0,
    "whole_output": False,
    "target_length": "none",
    "num_generations": 1,
    "sync_steps": 5000,
    "learning_rate": 1e-5,
    "max_grad_norm": 0.0,
}


@dataclass
class SyncedReinforceConfig(GuardedConfig):
    """The shared settings, and those of sampling and of the update. A batch size counts completions."""

    t5_factor = 3.0

    disable_dropout: bool = setting(True, "Train without dropout, so that importance ratios are 1 right after a sync.")
    sync_steps: int | None = setting(
        None,
        "The most optimizer steps between two syncs of the behavior policy. 1 is on-policy, and 0 never syncs. The "
        "default depends on the rewards and on the length of the run.",
    )
    min_effective_sample_size: float | None = setting(
        None,
        "Sync early when the effective sample size falls below this share of its value after the last sync. The "
        "default is 0.3.",
    )

    num_generations: int | None = setting(
        None, "The number of samples for each prompt. The default depends on the rewards."
    )
    temperature: float = setting(1.0, "The temperature of the behavior policy, and of the policy in the loss.")
    top_k: int | None = setting(0, "Sample from this many of the likeliest tokens. 0 or None samples from all of them.")
    top_p: float = setting(1.0, "Sample from the likeliest tokens that together have this probability.")
    steps_per_generation: int | None = setting(
        None, "The number of batches that are sampled at once. By default, all batches up to the next sync."
    )
    rollout_device: str | None = setting(
        None, "A second device, such as cuda:1, that samples and scores while the policy updates."
    )
    mask_truncated_completions: bool = setting(False, "Do not train on samples that reached no stop token.")

    max_tool_calling_iterations: int | None = setting(None, "The most rounds of tool calls in one episode.")
    tool_timeout: float | None = setting(300.0, "Seconds after which a tool call fails. None means no limit.")
    threaded_tools: str = setting(
        "environments", "Which synchronous tools run side by side in threads: 'environments', 'all' or 'none'."
    )
    max_concurrent_tool_calls: int = setting(64, "The most tool calls that one process runs at the same time.")

    use_vllm: bool = setting(False, "Sample with vLLM. The `vllm_` settings mean what they mean in TRL.")
    vllm_mode: str = setting(
        "colocate", "'colocate' runs vLLM in each training process, and 'server' uses a `vllm serve` process."
    )
    vllm_server_base_url: str | None = setting(None, "The server's address, in place of its host and port.")
    vllm_server_host: str = setting("0.0.0.0", "The server's host.")
    vllm_server_port: int = setting(8000, "The server's port.")
    vllm_server_timeout: float = setting(240.0, "Seconds to wait for the server to start.")
    vllm_group_port: int = setting(51216, "The port on which weights go to the server over NCCL.")
    vllm_gpu_memory_utilization: float = setting(0.3, "The share of each GPU that a colocated engine takes.")
    vllm_tensor_parallel_size: int = setting(1, "The number of GPUs that share a colocated engine.")
    vllm_max_model_length: int | None = setting(
        None, "The most tokens that a colocated engine takes for a prompt and its completion."
    )
    vllm_enable_sleep_mode: bool = setting(False, "Move a colocated engine off the GPU while the policy updates.")
    vllm_model_impl: str = setting("vllm", "A colocated engine's implementation: 'vllm' or 'transformers'.")

    reward_weights: list[float] | None = setting(None, "A weight for each reward in `reward_funcs`.")
    reward_scale: float = setting(1.0, "A factor that multiplies every reward.")
    reward_clip: float | None = setting(
        None, "Clip each reward to between minus and plus this value, after `reward_scale`."
    )
    baseline: str = setting(
        "centred", "'centred' subtracts a baseline from every reward. 'none' uses the raw rewards, as the thesis does."
    )
    exact_term: bool = setting(
        True,
        "Compute each token's own advantage exactly, as a sum over the vocabulary. If False, use only the sampled "
        "token.",
    )
    divergence: str | None = setting(
        None,
        "The divergence from the teacher that training lowers: 'reverse_kl', 'forward_kl', 'symmetric_kl' or 'jsd'. "
        "The default depends on the rewards.",
    )
    entropy_coef: float | None = setting(
        None,
        "The weight of the entropy bonus. The student learns its teacher at this temperature. The default is "
        "a share of the teachers' total weight.",
    )
    discount: float | None = setting(
        None,
        "The discount on the dense rewards of later tokens. Rewards for whole completions are not discounted. The "
        "default depends on the rewards.",
    )
    verifier_likelihood: bool | None = setting(
        None,
        "Make completions that a verifier passes likelier and those that it fails less likely, without a baseline. By"
        " default it is on when there is a teacher too.",
    )
    whole_output: bool | None = setting(
        None,
        "Aim at the reward model's likeliest whole output, as beam search does, and not at its greedy output. By "
        "default it is on when the policy is its own reward model.",
    )
    teacher_rows: bool | None = setting(
        None, "Fine-tune on the teacher's own outputs while the student is far from the teacher. By default it is on."
    )
    score_objective: str | None = setting(
        None,
        "The objective of rows without a teacher. The default, 'log_mean', ignores the scale and offset of the scores. "
        "'mean' takes the scores as they are.",
    )
    ratio_cap: float | None = setting(2.0, "The largest importance ratio that the loss uses.")
    beta: float | None = setting(
        None,
        "The weight of the KL penalty toward the initial policy. 0 turns the penalty off. By default only rows "
        "without a teacher have one.",
    )
    target_kl: float | None = setting(
        None, "Adjust `beta` during the run to hold the KL at this many nats for each completion. By default it is off."
    )
    loss_normalization: str = setting("tokens", "Divide a step's loss by its number of 'tokens' or of 'sequences'.")

    target_length: str | None = setting(
        None,
        "The length at which to hold the greedy outputs: 'start' for their initial length, 'references' for that of "
        "the references, or a number of tokens. 'none' leaves the length free.",
    )
    log_completions: bool = setting(False, "Print some samples with each log.")
    num_completions_to_print: int | None = setting(
        4, "The number of samples that `log_completions` prints. None prints the whole step."
    )

    @classmethod
    def thesis(cls, output_dir: str | None = None, **settings: Any) -> "SyncedReinforceConfig":
        """The settings of Algorithm 1 in Hao (2023), with its scaling and clipping. `settings` override them."""
        controlled = {"beta": None} if settings.get("target_kl") else {}
        return cls(**{"output_dir": output_dir, **THESIS, **controlled, **settings})

    def check(self) -> None:
        super().check()
        self._require("0 or more", lambda x: x >= 0, "sync_steps", "entropy_coef", "beta", "target_kl")
        self._require("at least 1", lambda x: x >= 1, "num_generations", "steps_per_generation")
        self._require("above 0", lambda x: x > 0, "temperature", "reward_scale", "reward_clip", "ratio_cap")
        self._require("in [0, 1]", lambda x: 0 <= x <= 1, "discount", "min_effective_sample_size")
        self._require("0 or more", lambda x: x >= 0, "max_tool_calling_iterations")
        self._require("at least 1", lambda x: x >= 1, "max_concurrent_tool_calls")
        self._require("above 0 and finite", lambda x: 0 < x < float("inf"), "tool_timeout")
        self._choose("threaded_tools", "environments", "all", "none")
        self._choose("baseline", "centred", "none")
        self._choose("score_objective", None, "log_mean", "mean")
        if self.beta == 0 and self.target_kl:
            raise ValueError("beta=0 turns the KL penalty off, and target_kl needs it. Leave one of them out.")
        self._choose("loss_normalization", "tokens", "sequences")
        self._choose("divergence", None, "reverse_kl", "forward_kl", "symmetric_kl", "jsd")
        if self.divergence not in (None, "reverse_kl") and not self.exact_term:
            raise ValueError(f"divergence={self.divergence!r} is a sum over the vocabulary, so it needs exact_term.")
        _ = self.decoding
        self._choose("vllm_mode", "colocate", "server")
        if self.use_vllm and self.rollout_device and self.vllm_mode == "colocate":
            raise ValueError("A colocated vLLM samples on the training device. Leave out rollout_device.")
        if self.baseline == "none" and (self.exact_term or self.discount != 1):
            raise ValueError(
                "baseline='none' keeps the logits' offsets, which cancel only with discount=1 and exact_term=False."
            )
        if self.baseline == "none" and self.score_objective == "log_mean":
            raise ValueError("score_objective='log_mean' rescales the centred scores, so it needs baseline='centred'.")
        target = str(self.target_length).lower()
        if target not in ("start", "references", "none") and not (
            target.replace(".", "", 1).isdigit() and float(target) >= 1
        ):
            raise ValueError(f"target_length must be 'start', 'references', 'none' or a number, not {target!r}.")
        if self.target_length is not None:
            self.target_length = target

    def warn_of_idle_settings(self) -> None:
        super().warn_of_idle_settings()
        if self.neftune_noise_alpha:  # type: ignore[has-type]
            logger.warning("neftune_noise_alpha is turned off: the behavior policy would not share the policy's noise.")
            self.neftune_noise_alpha = None
        for name in (name for name in self._changed() if name.startswith("vllm_")):
            mode = "server" if name.startswith(("vllm_server", "vllm_group")) or name == "vllm_mode" else "colocate"
            if not self.use_vllm or mode != self.vllm_mode:
                logger.warning(f"{name} has no effect without use_vllm=True and vllm_mode={mode!r}.")

    @property
    def vllm_url(self) -> str | None:
        if not (self.use_vllm and self.vllm_mode == "server"):
            return None
        return Server(self.vllm_server_base_url or f"http://{self.vllm_server_host}:{self.vllm_server_port}").url

    @property
    def prompts_per_step(self) -> int:
        if self.completions_per_step % (samples := self.num_generations or 1):
            raise ValueError(
                f"A step has {self.completions_per_step} completions (batch size × accumulation × processes), which "
                f"must be a multiple of num_generations ({self.num_generations})."
            )
        return self.completions_per_step // samples

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.max_completion_length or 1, self.temperature, self.top_k or 0, self.top_p)

    @property
    def own_rollout_device(self) -> torch.device | None:
        """With several processes on a machine, each takes the next device after the one named."""
        device = torch.device(self.rollout_device) if self.rollout_device else None
        if device is None or device.type != "cuda":
            return device
        if (index := (device.index or 0) + self.local_process_index) >= (count := torch.cuda.device_count()):
            raise ValueError(f"rollout_device needs cuda:{index}, and this machine has {count} GPUs.")
        return torch.device("cuda", index)
