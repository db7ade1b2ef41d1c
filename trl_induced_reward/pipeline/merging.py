"""A trained adapter merged into its base, as a whole model for `from_pretrained` and `vllm serve`."""

from accelerate import PartialState

from ..models.loading import load_model, load_tokenizer
from ..models.saving import save_merged
from ..text.encoding import Encoder
from ..trainers.policy import declare_stops
from .configs import policy_loading
from .folders import MERGED, Folders, Run
from .options import Options
from .sources import weights_digest


def merge_adapter(run: Run, overwrite: bool = False) -> None:
    """It is merged on the CPU, and stays in float32: a narrower type would round small updates away."""
    path = run.folder / MERGED
    folder = Folders(path, overwrite, "config.json").open(path, {"adapter's weights": weights_digest(run.model)})
    if not folder.finished():
        folder.claim()
        if PartialState().is_main_process:
            loading: Options = policy_loading(run.options) | {"dtype": "float32"}
            model, tokenizer = load_model(run.model, **loading), load_tokenizer(run.model, **loading)
            declare_stops(model, Encoder(model, tokenizer))
            save_merged(model, path, tokenizer)
        folder.finish(Run(str(path), path))
    if PartialState().is_main_process:
        print(f"The merged model is in {path}")
