"""Teacher forcing on the pairs, which gives the SFT model that the second stage starts from."""

import glob
import math
from functools import cache
from pathlib import Path

from datasets import Dataset
from trl import ModelConfig

from ..compute.sampling import derive_seed
from ..models.loading import load_tokenizer, require_folder
from ..storage.runs import changed_settings, read_run
from .configs import MACHINE, TRAINERS, new_adapter, trainer_config
from .folders import Folders, Run, holds_users_model, weights_digest
from .settings import READING, Options, given, policy_loading, run_settings, subset
from .splits import digest, first
from .training import train_and_save

_LEAST_STEPS = 50
_SIZES = ("max_pairs", "teacher_forcing_steps")
_ASKING = ("teacher_forcing_learning_rate", "teacher_forcing_batch_size", "start_dir")  # each turns this stage on


class FirstStage:
    """An experiment's SFT models. Runs share one, unless their options change how it is trained."""

    pairs: Dataset  # set later, because how the data is split depends on `is_skipped`

    def __init__(self, shared: Options, folders: Folders) -> None:
        self._shared, self._folders = shared, folders
        self.path = Path(shared.get("start_dir") or folders.root / "start")
        self._defaults = folders.defaults(self.path)
        self._world_size = trainer_config("teacher_forcing", given(shared, *MACHINE), self.path).world_size
        self._is_chat: dict[str, bool] = {}
        self._digest = cache(lambda count: digest(first(self.pairs, count)))

    def is_skipped(self, options: Options) -> bool:
        """A chat model is already fine-tuned, and more fine-tuning can harm it. So by default it skips this stage."""
        if options.get("teacher_forcing_steps") is not None:
            return options["teacher_forcing_steps"] == 0
        if given(self._defaults | options, *_ASKING):
            return False
        if (model := options["model_name_or_path"]) not in self._is_chat:
            require_folder(model)
            self._is_chat[model] = bool(load_tokenizer(model, **policy_loading(options)).chat_template)
        return self._is_chat[model]

    def model(self, options: Options) -> str:
        """Where the second stage will find its model."""
        return str(self._path(options)) if "pairs" in self._identity(options) else options["model_name_or_path"]

    def identity(self, options: Options) -> Options:
        """All that decides the SFT model's weights."""
        return self._identity(options) | {"starting weights": weights_digest(options["model_name_or_path"])}

    def run(self, options: Options, reads: list[object]) -> Run:
        model, path, identity = options["model_name_or_path"], self._path(options), self.identity(options)
        own = subset(options, ModelConfig) | self._training(options)
        own |= given(options, *MACHINE, "dataset_name", "max_completion_length")
        if options.get("start_dir") and holds_users_model(path):
            raise ValueError(
                f"start_dir holds a model that this command did not write: {path}. To start from that model, pass it "
                "as --model, with --teacher_forcing_steps 0 and without start_dir."
            )
        with self._folders.claim(path, identity, reads) as folder:
            if run := folder.finished(own):
                return run
            if "pairs" not in identity:
                return folder.finish(Run(model, path, options=own))
            config, pairs = trainer_config("teacher_forcing", own, path), first(self.pairs, options.get("max_pairs"))
            trainer = TRAINERS["teacher_forcing"](model, config, pairs, peft_config=new_adapter(model, own))
            return folder.finish(train_and_save(trainer, own))

    def _training(self, options: Options) -> Options:
        """The trainer's settings. If they have no learning rate, the trainer chooses one for the model's size."""
        settings = run_settings(self._defaults | options)
        pairs, batch = len(first(self.pairs, settings.max_pairs)), settings.teacher_forcing_batch_size
        two_epochs = math.ceil(2 * pairs / (batch * self._world_size))
        own = {
            "max_steps": settings.teacher_forcing_steps or max(two_epochs, _LEAST_STEPS),
            "learning_rate": settings.teacher_forcing_learning_rate,
            "per_device_train_batch_size": batch,
            "seed": options.get("data_seed") or 0,
        }
        return given(own, *own) | given(options, *READING)

    def _identity(self, options: Options) -> Options:
        model = subset(options, ModelConfig)
        if not self.pairs or self.is_skipped(options):
            return model
        return model | self._training(options) | {"pairs": self._digest(options.get("max_pairs"))}

    def _path(self, options: Options) -> Path:
        sizes = {name: options[name] for name in _SIZES if options.get(name) != self._shared.get(name)}
        path = Path(str(self.path) + "".join(f"-{name}-{value}" for name, value in sizes.items()))
        if (identity := self._identity(options)) == self._identity(self._shared | sizes):
            return path
        # The run differs in some other setting, such as its template. Reuse a folder that has the same settings.
        for other in sorted(path.parent.glob(f"{glob.escape(path.name)}-??????")):
            if not changed_settings(read_run(other).get("settings", {}), identity):
                return other
        return Path(f"{path}-{derive_seed(sorted(identity.items())) % 16**6:06x}")
