"""A trained adapter merged into its base, as a whole model for `from_pretrained` and `vllm serve`."""

from accelerate import PartialState

from ..models.loading import load_model, load_tokenizer
from ..text.encoding import Encoder
from ..trainers.policy import declare_stops
from .configs import policy_loading
from .folders import MERGED, Run, RunFolder
from .sources import weights_digest


def merge_adapter(run: Run, overwrite: bool = False) -> None:
    """It is merged on the CPU, and by default in float32: a narrower type would round small updates away."""
    folder = RunFolder(run.folder / MERGED, {"adapter's weights": weights_digest(run.model)}, overwrite=overwrite)
    if not folder.finished:
        folder.claim()
        if PartialState().is_main_process:
            loading = {"dtype": "float32", **policy_loading(run.options)}
            model, tokenizer = load_model(run.model, **loading).merge_and_unload(), load_tokenizer(run.model, **loading)
            declare_stops(model, Encoder(model, tokenizer))
            model.save_pretrained(folder.path)
            tokenizer.save_pretrained(folder.path)
        folder.finish(Run(str(folder.path), folder.path))
    if PartialState().is_main_process:
        print(f"The merged model is in {folder.path}")
