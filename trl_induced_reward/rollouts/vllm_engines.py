"""vLLM as a server and in this process."""

import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from packaging.version import Version
from peft import PeftModel
from torch import Tensor

from ..compute.inference import on_every_process
from ..compute.language_model import LanguageModel
from ..models.server import Server, ServerError, sampling
from ..protocols import Decoding, Ids, Sample
from ..trl_internals import ensure_master_addr_port, nccl_client
from .vllm_weights import checkpoint_blocks, save_adapter, save_whole

logger = logging.getLogger(__name__)

_LONGEST_THAT_FITS = -1  # as vLLM's max_model_len
_CACHE_RESET_SECONDS = 15.0
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}


class ServerEngine:
    """A vLLM server. Each process samples from it. The main process sends it weights, over NCCL or as files."""

    def __init__(self, model: LanguageModel, args: Any, accelerator: Accelerator) -> None:
        self._server, self._accelerator, self._model = Server(args.vllm_url), accelerator, model
        self.title = f"The server at {self._server.url}"
        if not self._server.wait(args.vllm_server_timeout):
            raise ServerError(f"{self.title} does not answer after {args.vllm_server_timeout:g} seconds.")
        self._base_name, _, self.max_length = self._server.card()
        self._name, self._folder = self._base_name, Path(args.output_dir).resolve() / "_for_vllm"
        self._nccl: Any = on_every_process(lambda: self._join_nccl(args) if accelerator.is_main_process else None)
        uses_nccl = gather_object([self._nccl is not None])[0]
        self._sends_adapter, self._why_no_adapter = isinstance(model.module, PeftModel) and not uses_nccl, ""
        self._shapes: list[tuple[str, str, list[int]]] = []

    def receive(self) -> None:
        gather_object([None])  # wait for every process, since another may still be sampling with the old weights
        name = on_every_process(lambda: self._send() if self._accelerator.is_main_process else None)
        self._name = gather_object([name])[0]

    def fall_back(self) -> bool:
        if self._name == self._base_name:
            return False
        self._give_up_adapter("With the adapter, the server's log-probabilities are not the policy's.")
        return True

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        stop_ids, size = self._model.encoder.stop_ids, self._model.vocabulary_size
        return self._server.sample(self._name, prompts, decoding, seeds, stop_ids, size)

    def _join_nccl(self, args: Any) -> Any:
        """Return TRL's client if weights can reach the server over NCCL, and otherwise None."""
        if self._accelerator.device.type != "cuda":
            return None
        try:
            config = json.loads(self._server.request("/server_info?config_format=json"))["vllm_config"]
            if not config["weight_transfer_config"]:
                return None
        except (ServerError, LookupError, TypeError, ValueError):  # it is not in development mode
            return None
        with self._naming_the_server():
            if client := nccl_client(self._server.url, self._server.session(retry=False), args.vllm_group_port):
                client.init_communicator(device=self._accelerator.device)
        return client

    def _send(self) -> str:
        """Send the weights, and return the model name under which the server offers them."""
        name = self._base_name
        if self._sends_adapter:
            try:
                name = self._send_adapter()
            except ServerError as error:
                # The server is gone, or it accepted adapters before.
                if error.status is None or self._name != self._base_name:
                    raise
                self._give_up_adapter(str(error))
        if not self._sends_adapter:
            send = self._send_over_nccl if self._nccl else self._send_whole
            send()
            self._reset_prefix_cache()
        if self._name != self._base_name:
            self._server.request("/v1/unload_lora_adapter", {"lora_name": self._name})
        return name

    def _reset_prefix_cache(self) -> None:
        """While a request is running, vLLM keeps the cache and answers 200 with `{"success": false}`."""
        deadline = time.monotonic() + _CACHE_RESET_SECONDS
        while not self._server.reset_prefix_cache():
            if time.monotonic() > deadline:
                raise ServerError(
                    f"{self.title} still holds the old weights' prefix cache, because other requests are running. "
                    "Give the run a server of its own."
                )
            time.sleep(0.2)

    def _send_adapter(self) -> str:
        """Send the adapter under a new name, so that the server uses nothing that it cached for the old weights."""
        name = f"policy-{uuid4().hex[:8]}"
        save_adapter(self._model.module, self._empty_folder())
        self._server.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder)}, retry=False)
        return name

    def _give_up_adapter(self, reason: str) -> None:
        self._sends_adapter, self._why_no_adapter = False, f" An adapter was tried first. {reason}"
        if self._accelerator.is_main_process:
            logger.warning(f"Whole weights are sent, which is slower than an adapter. {reason}")

    def _send_whole(self) -> None:
        try:
            save_whole(self._model.module, self._empty_folder())
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
            self._server.request("/collective_rpc", reload, retry=False)
        except ServerError as error:
            if error.status is None:
                raise
            needs = f"To take weights it needs VLLM_SERVER_DEV_MODE=1, and must see {self._folder}."
            raise ServerError(f"{error} {needs}{self._why_no_adapter}", error.status) from None
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _send_over_nccl(self) -> None:
        if not self._shapes:  # the server must know them all before the first weight comes
            weights = _named_weights(self._model)
            self._shapes = [(name, str(x.dtype).removeprefix("torch."), list(x.shape)) for name, x in weights]
        on_device = ((name, x.to(self._accelerator.device)) for name, x in _named_weights(self._model))
        with self._naming_the_server():
            self._nccl.update_named_params(self._shapes, on_device)

    def _empty_folder(self) -> Path:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        return self._folder

    @contextmanager
    def _naming_the_server(self) -> Iterator[None]:
        """TRL's client raises a plain `Exception` for a refusal."""
        try:
            yield
        except Exception as error:
            raise ServerError(f"{self.title} takes no weights over NCCL: {error}") from error


class ColocatedEngine:
    """vLLM inside each training process. It reads the policy's config by name, and its weights from the policy."""

    title = "vLLM"

    def __init__(self, model: LanguageModel, args: Any, accelerator: Accelerator) -> None:
        try:
            import vllm
        except ImportError as error:
            raise ImportError("use_vllm needs vLLM. Run: pip install 'trl[vllm]'") from error
        if not model.name:
            raise ValueError("A colocated vLLM loads the policy by name. Save the model, and pass its folder.")
        size, rank, processes = args.vllm_tensor_parallel_size, accelerator.process_index, accelerator.num_processes
        if processes % size:
            raise ValueError(f"vllm_tensor_parallel_size, {size}, must divide the number of processes, {processes}.")
        self._model, self._sleeps, self._asleep = model, args.vllm_enable_sleep_mode, False
        self._group = torch.distributed.new_subgroups(size)[0] if size > 1 else None

        os.environ.update(RANK=str(rank), LOCAL_RANK=str(accelerator.local_process_index), WORLD_SIZE=str(processes))
        ensure_master_addr_port()
        # Past LongRoPE's switch, vLLM gives even short rows the frequencies of long ones.
        limit = model.encoder.max_length if args.max_length else model.rope_switch or _LONGEST_THAT_FITS
        options: dict[str, Any] = {}
        if set(getattr(model.config, "layer_types", None) or ()) - _PLAIN_LAYERS:
            # With whole CUDA graphs, vLLM refuses to start unless the recurrent states of a full batch fit.
            options["compilation_config"] = {"cudagraph_mode": "PIECEWISE"}
        if Version(vllm.__version__).release >= (0, 34):
            options["enable_extensible_kv_cache"] = False  # it would cap the memory of the whole process
        self._llm = vllm.LLM(
            model.name,
            revision=getattr(model.base.config, "_commit_hash", None),
            trust_remote_code=type(model.base).__module__.startswith("transformers_modules."),  # already trusted
            model_impl=args.vllm_model_impl,
            skip_tokenizer_init=True,
            language_model_only=True,
            distributed_executor_backend="external_launcher",
            tensor_parallel_size=size,
            seed=rank // size,
            gpu_memory_utilization=args.vllm_gpu_memory_utilization,
            max_model_len=args.vllm_max_model_length or limit,
            max_num_batched_tokens=4096,  # with more, vLLM reserves memory that the cache needs
            enable_sleep_mode=self._sleeps,
            logprobs_mode="processed_logprobs",
            **options,
        )
        self.max_length: int = min(gather_object([self._llm.llm_engine.model_config.max_model_len]))
        self._sleep()

    def receive(self) -> None:
        self._wake()
        self._llm.collective_rpc("reload_weights", kwargs={"weights_iterator": _named_weights(self._model)})
        self._llm.reset_prefix_cache()

    def fall_back(self) -> bool:
        return False

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        from vllm import SamplingParams

        rows = [
            (ids, sampling(decoding, seed, self._model.encoder.stop_ids))
            for ids, seed in zip(prompts, seeds, strict=True)
        ]
        start = 0
        if self._group is not None:  # the processes that share a model must all ask for the same rows
            shares: list[Any] = [None] * self._group.size()
            torch.distributed.all_gather_object(shares, rows, group=self._group)
            rows, start = [row for share in shares for row in share], sum(map(len, shares[: self._group.rank()]))
        self._wake()
        outputs = self._llm.generate(
            [{"prompt_token_ids": list(ids)} for ids, _ in rows],
            # Flat log-probabilities take a few bytes for each of a period's tokens, where the default takes a dict.
            [SamplingParams(**settings, detokenize=False, flat_logprobs=True) for _, settings in rows],
            use_tqdm=False,
        )
        self._sleep()
        return [_sample_of(output.outputs[0], decoding) for output in outputs[start : start + len(prompts)]]

    def _sleep(self) -> None:
        if self._sleeps and not self._asleep:
            self._llm.sleep(level=1)  # level 2 would forget the lagged weights
            self._asleep = True

    def _wake(self) -> None:
        if self._asleep:
            torch.cuda.empty_cache()  # vLLM needs the memory that the update has freed
            self._llm.wake_up()
            self._asleep = False


def _named_weights(model: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    for block in checkpoint_blocks(model.module):
        yield from block.items()


def _sample_of(completion: Any, decoding: Decoding) -> Sample:
    ids = tuple(completion.token_ids)
    if not decoding.temperature:
        return Sample(ids, torch.zeros(len(ids)))
    return Sample(ids, torch.tensor([table[i].logprob for i, table in zip(ids, completion.logprobs, strict=True)]))
