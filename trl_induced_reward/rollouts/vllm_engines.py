"""vLLM as a server and in this process. TRL builds the colocated engine and sends weights over NCCL."""

import inspect
import logging
import shutil
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from uuid import uuid4

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from peft import PeftModel
from safetensors.torch import save_file

from ..compute.inference import on_every_process
from ..compute.language_model import LanguageModel
from ..models.copies import frozen_copy
from ..models.server import Server, ServerError, sampling
from ..protocols import Decoding, Ids, Sample
from ..storage.files import writing
from ..trl_internals import vllm_parts

logger = logging.getLogger(__name__)

_COLOCATED_SEQUENCES = 1024


class ServerEngine:
    """Every process samples for itself. The main one sends weights, by the first way that the server offers."""

    def __init__(self, model: LanguageModel, args: Any, accelerator: Accelerator) -> None:
        self._server, self._args, self._accelerator = Server(args.vllm_url), args, accelerator
        self._server.wait(args.vllm_server_timeout)
        card = self._server.card()
        self._name = self._base_name = card["id"]
        self.max_length = card["max_model_len"]
        self._stop_ids, self._folder = model.encoder.stop_ids, Path(args.output_dir).resolve() / "_for_vllm"
        self._takes_adapters, self._trl = isinstance(model.module, PeftModel), None
        if accelerator.device.type == "cuda" and self._offers_nccl():
            address = {"server_base_url": self._server.url, "group_port": args.vllm_group_port}
            self._trl = _trl_engine(model, accelerator, mode="server", **address)

    def receive(self, model: LanguageModel) -> None:
        if self._trl:
            self._trl.sync_weights()
            return
        sent = on_every_process(lambda: self._send(model.module) if self._accelerator.is_main_process else None)
        self._name = gather_object([sent])[0]

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        return self._server.sample(self._name, prompts, decoding, seeds, self._stop_ids)

    def _offers_nccl(self) -> bool:
        try:
            config = self._server.request("/server_info?config_format=json")["vllm_config"]
        except ServerError:
            return False
        return bool(config.get("weight_transfer_config")) and hasattr(vllm_parts()[1], "update_named_params")

    def _send(self, module: Any) -> str:
        """Through a folder that the server can read. Returns the name under which it serves the weights."""
        if self._takes_adapters:
            try:
                return self._send_adapter(module)
            except ServerError as error:
                if error.status is None or self._name != self._base_name:
                    raise
                logger.warning(f"Whole weights are sent, which is slower than an adapter. {error}")
                self._takes_adapters = False
        self._save(frozen_copy(module).merge_and_unload() if isinstance(module, PeftModel) else module)
        try:
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(self._folder)}}
            self._server.request("/collective_rpc", reload, retry=False)
            self._server.request("/reset_prefix_cache", {})
        except ServerError as error:
            needs = f" To take weights it needs VLLM_SERVER_DEV_MODE=1, and must see {self._folder}."
            raise ServerError(f"{error}{needs * bool(error.status)}", error.status) from None
        finally:
            shutil.rmtree(self._folder)
        return self._base_name

    def _send_adapter(self, module: Any) -> str:
        """A new name each time, so that nothing cached for the old weights is used."""
        name = f"policy-{uuid4().hex[:8]}"
        self._save(module)
        self._server.request("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(self._folder)}, retry=False)
        if self._name != self._base_name:
            self._server.request("/v1/unload_lora_adapter", {"lora_name": self._name})
        return name

    def _save(self, module: Any) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        with writing(self._folder):
            module.save_pretrained(
                self._folder, **{} if isinstance(module, PeftModel) else {"max_shard_size": "9999GB"}
            )
            if not isinstance(module, PeftModel) and (head := _tied_head(module)):
                save_file(head, self._folder / "head.safetensors")


class ColocatedEngine:
    def __init__(self, model: LanguageModel, args: Any, accelerator: Accelerator) -> None:
        names = ("tensor_parallel_size", "gpu_memory_utilization", "max_model_length", "model_impl")
        settings = {name: getattr(args, f"vllm_{name}") for name in names}
        self._trl = _trl_engine(
            model,
            accelerator,
            mode="colocate",
            max_num_seqs=_COLOCATED_SEQUENCES,
            **settings,
            enable_sleep_mode=args.vllm_enable_sleep_mode,
        )
        self._model, self._sleeps, self._awake = model, args.vllm_enable_sleep_mode, False
        self._group, self.max_length = getattr(self._trl, "tp_group", None), args.vllm_max_model_length

    def receive(self, model: LanguageModel) -> None:
        if self._sleeps and self._awake:
            self._trl.llm.sleep(level=1)
        self._trl.sync_weights()  # which wakes the weights
        if self._sleeps:
            self._trl.llm.wake_up(tags=["kv_cache"])
            self._awake = True

    def sample(self, prompts: Sequence[Ids], decoding: Decoding, seeds: Sequence[int]) -> list[Sample]:
        def read(output: Any) -> Sample:
            ids, tables = output.outputs[0].token_ids, output.outputs[0].logprobs
            return Sample(tuple(ids), torch.tensor([table[i].logprob for i, table in zip(ids, tables, strict=True)]))

        settings = [sampling(decoding, seed, self._model.encoder.stop_ids) for seed in seeds]
        samples = [read(output) for output in self._generate(prompts, settings)]
        if self._sleeps:
            self._trl.llm.sleep(level=1)  # level 2 would forget the lagged weights
            self._awake = False
        return samples

    def _generate(self, prompts: Sequence[Ids], settings: list[dict[str, Any]]) -> list[Any]:
        """The processes that share a model must all ask for the same rows."""
        from vllm import SamplingParams

        if self._sleeps and not self._awake:
            self._trl.llm.wake_up()
            self._awake = True
        shares, rank = [list(zip(prompts, settings, strict=True))], 0
        if self._group is not None:
            own, shares, rank = shares[0], [[]] * self._group.size(), self._group.rank()
            torch.distributed.all_gather_object(shares, own, group=self._group)
        rows, start = [row for share in shares for row in share], sum(map(len, shares[:rank]))
        asked = [{"prompt_token_ids": list(ids)} for ids, _ in rows], [SamplingParams(**own) for _, own in rows]
        return self._trl.llm.generate(*asked, use_tqdm=False)[start : start + len(prompts)]


def _tied_head(module: Any) -> dict[str, torch.Tensor]:
    """A checkpoint leaves it out, and vLLM on a CPU then keeps its packed copy of the old one."""
    head = module.get_output_embeddings()
    names = [f"{name}.weight" for name, layer in module.named_modules() if layer is head]
    return {names[0]: head.weight.data} if head.weight is module.get_input_embeddings().weight else {}


def _trl_engine(model: LanguageModel, accelerator: Accelerator, **settings: Any) -> Any:
    """TRL gets the lagged copy, which is whole, so it is shown an accelerator that shards nothing."""
    generation = vllm_parts()[0]
    names = ("device", "is_main_process", "local_process_index", "num_processes", "process_index", "wait_for_everyone")
    plain = SimpleNamespace(**{name: getattr(accelerator, name) for name in names})
    plain.state = SimpleNamespace(deepspeed_plugin=None, fsdp_plugin=None)
    if "is_fsdp_enabled" in inspect.signature(generation).parameters:
        settings["is_fsdp_enabled"] = False
    return generation(model.module, plain, processing_class=model.encoder.tokenizer, **settings)
