"""Generates a model's outputs for scoring. By default no output is cut at a fixed length."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..compute.inference import map_over_ranks
from ..compute.language_model import LanguageModel, frozen_model
from ..compute.sampling import derive_seed, sample
from ..evaluation.degeneration import is_loop
from ..models.loading import load_frozen, load_tokenizer
from ..protocols import Decoding, Ids, Row
from ..text.chat_settings import chat_settings
from ..text.encoding import Encoder
from ..text.messages import answer
from ..text.views import TemplateView
from .tasks import parse_decoding

_LEAST_LIMIT = 64
_GROWTH = 4  # the limit is multiplied by this for outputs that reach it
_LOOP_CHARACTERS = 4096  # a repetition must be this long before decoding stops for it


class Outputs(NamedTuple):
    texts: list[str]
    cut_rows: list[int]  # the rows whose prompt or output was truncated, counted from 1

    @property
    def truncated(self) -> list[bool]:
        cut = set(self.cut_rows)
        return [number in cut for number in range(1, len(self.texts) + 1)]


def open_model(name: str, reading: dict[str, Any], loading: dict[str, Any]) -> LanguageModel:
    """`reading` may hold a `template`, a `system_prompt`, `chat_template_kwargs`, `tools` and a `max_length`."""
    module, tokenizer = load_frozen(name, **loading), load_tokenizer(name, **loading)
    return frozen_model(module, tokenizer, max_length=reading.get("max_length")).with_view(
        TemplateView(reading.get("template"), reading.get("system_prompt")),
        chat_settings(reading.get("chat_template_kwargs"), reading.get("tools")),
    )


def generate_texts(
    model: str, rows: Sequence[Row], decoding: str = "greedy", max_completion_length: int | None = None, **reading: Any
) -> list[str]:
    """A saved model's output for each row. The processes of a run share the work, so all must call it.

    Args:
        model: The model's name or folder.
        rows: Dictionaries that each have a `prompt`.
        decoding: `"greedy"`, `"num_beams=5"`, `"temperature=0.7,top_k=20"` and the like.
        max_completion_length: The most tokens in an output. By default each runs to its end, or until it loops.
        reading: The `template`, `system_prompt`, `chat_template_kwargs`, `tools` and `max_length` used in training.
    """
    return decode(open_model(str(model), reading, {}), list(rows), decoding, max_completion_length).texts


def decode(model: LanguageModel, rows: Sequence[Row], decoding: str, limit: int | None) -> Outputs:
    """Without a `limit`, an output ends at its stop token, at the model's own limit, or once it is a long loop."""
    settings: dict[str, Any] = parse_decoding(decoding)
    encoder = model.encoder
    references = [answer(row["completion"]) for row in rows if row.get("completion") is not None]
    needed = len(encoder.ids(max(references, key=len))) + 1 if references else _LEAST_LIMIT

    def decode_part(part: slice) -> list[tuple[str, bool]]:
        room = {place: limit or _room(encoder, rows[place], needed) for place in range(len(rows))[part]}
        pending, allowed = list(room), limit or max(2 * needed, _LEAST_LIMIT)
        outputs: dict[int, Ids] = {}
        lost_prompt: dict[int, bool] = {}
        while pending:
            for size in {min(allowed, room[place]) for place in pending}:
                places, prompts = [place for place in pending if min(allowed, room[place]) == size], []
                for place in places:
                    cut_before = encoder.truncated_prompts
                    prompts.append(encoder.prompt(rows[place], size))
                    lost_prompt[place] = encoder.truncated_prompts > cut_before
                seeds = [derive_seed(0, place) for place in places]  # so a longer attempt repeats the shorter one
                samples = sample(model, prompts, Decoding(size, **settings), seeds)
                outputs |= {place: drawn.ids for place, drawn in zip(places, samples, strict=True)}
            pending = [place for place in pending if allowed < room[place] and _goes_on(encoder, outputs[place])]
            allowed *= _GROWTH
        return [(encoder.decode(outputs[i]), lost_prompt[i] or encoder.is_truncated(outputs[i])) for i in room]

    decoded = map_over_ranks(len(rows), decode_part)
    return Outputs([text for text, _ in decoded], [number for number, (_, cut) in enumerate(decoded, 1) if cut])


def _room(encoder: Encoder, row: Row, needed: int) -> int:
    """The longest output that fits beside the prompt. If that is less than `needed`, the prompt is truncated."""
    if encoder.is_encoder_decoder:
        return encoder.max_length - len(encoder.decoder_prefix)
    return max(encoder.max_length - len(encoder.prompt(row)), min(needed, encoder.max_length // 2))


def _goes_on(encoder: Encoder, ids: Ids) -> bool:
    """Whether an output reached its limit without looping, so that it deserves a higher limit."""
    return encoder.is_truncated(ids) and not is_loop(encoder.decode(ids), truncated=True, characters=_LOOP_CHARACTERS)
