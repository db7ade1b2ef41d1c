"""What a run reads: its folders, so that it never replaces them, and their contents, so that it sees them change."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

_BLOCKS, _BLOCK_BYTES = 4096, 2**14  # of a weights file. A smaller one is read whole
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin", "reward.json")


def local_paths(names: Iterable[object]) -> Iterator[Path]:
    """Those that are files or folders here, and each adapter's base model."""
    for name in filter(None, names):
        if (path := Path(str(name)).expanduser()).exists():
            yield path.resolve()
            if (adapter := path / "adapter_config.json").is_file():
                base = json.loads(adapter.read_bytes()).get("base_model_name_or_path")
                yield from local_paths([base] if base and Path(base).resolve() != path.resolve() else [])


def weights_digest(*names: object) -> str | None:
    """Changes with the weights in these folders. A model on the Hub or a server is known only by its name."""
    folders = [part for path in local_paths(names) for part in (path, *sorted(path.glob("part-*")))]
    files = [file for folder in folders for pattern in _WEIGHTS for file in sorted(folder.glob(pattern))]
    hashed = hashlib.blake2b(digest_size=6)
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(size // _BLOCKS, _BLOCK_BYTES)):
                file.seek(start)
                hashed.update(file.read(_BLOCK_BYTES))
    return hashed.hexdigest() if files else None
