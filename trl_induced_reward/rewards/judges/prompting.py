"""What a judge reads: a quoted completion and then a question, in the judge's chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ...protocols import Ids, Row, Span
from ...text.chat_settings import ChatSettings
from ...text.encoding import Encoder
from ...text.messages import as_messages, plain, words

NO_THINKING = {"enable_thinking": False, "thinking": False}  # the templates' two names for the switch

_MARK = "ASKED HERE"
_LONGEST_INLINE = 200  # characters. A longer column stands before the completion, where all that follows shares it
_LEAST_KNOWN = 0.7  # of a completion's characters
_FIELD = re.compile(r"\{\{|\}\}|\{([^\W\d][\w -]*)\}")
_SENTENCE_END = re.compile(r"(?<![.!?…])[.!?…]+[\"'”’)\]*]*(?=\s)|[。！？]+[」』”]*|(?<=\S)(?=[^\S\n]*\n)")
_ABOUT_THE_PROMPT = re.compile(
    r"\b(?:the|its|their) (?:prompt|request|question|instruction|task|query|user|conversation|source|original)"
    r"|\b(?:relevant|on.topic|off.topic|correct|helpful)\b",
    re.IGNORECASE,
)
_NAMING = re.compile(r"\b(mention|name|cite)s? ((?:an?|any) \w+)", re.IGNORECASE)
_NAMES_OF_A_REPLY = {"reply", "response", "completion"}
_OTHER_SUBJECTS = {"text", "answer", "message", "output", "sentence", "speaker", "writer", "assistant"}
_FUNCTION_WORDS = re.compile(r"an?|the|this|that|its?|is|are|was|does|do|did|has|have|of|to|in|on|with|for|and|or|any")


class Question(NamedTuple):
    """A question for one row."""

    context: tuple[tuple[str, str], ...]  # the label and the text of what stands before the completion
    text: str


class JudgePrompt:
    def __init__(
        self, encoder: Encoder, chat_settings: ChatSettings, answers: Sequence[str], show_prompt: bool | None
    ) -> None:
        self._encoder, self._answers, self._show_prompt = encoder, answers, show_prompt
        tokenizer = encoder.tokenizer
        self._tags = {
            token: entry.content
            for token, entry in tokenizer.added_tokens_decoder.items()
            if (entry.special or re.search(r"[<\[]", entry.content)) and token != tokenizer.unk_token_id
        }
        self._tags |= {token: tokenizer.convert_ids_to_tokens(token) for token in encoder.stop_ids}
        self._start: Ids = ()
        self._end: Ids = ()
        if encoder.chat:
            settings = {**NO_THINKING, **chat_settings}
            frame = encoder.chat.opening(as_messages(_MARK), settings) + encoder.chat.lead_in(settings)
            self._before, found, self._after = frame.partition(_MARK)
            if not found:
                raise ValueError("The judge's chat template leaves out the user's message.")
        else:
            self._before, self._after = "", "" if encoder.is_encoder_decoder else "\nAnswer:"
            encoded = tokenizer("a", return_special_tokens_mask=True)
            own = [place for place, added in enumerate(encoded.special_tokens_mask) if not added]
            self._start = tuple(encoded.input_ids[: own[0]])
            self._end = tuple(encoded.input_ids[own[-1] + 1 :]) if encoder.is_encoder_decoder else ()
        self._tags_before, self._tags_after = (
            sum(token in self._tags for token in ids) for ids in self._tokenise([self._before, self._after])
        )
        self.yes, self.no = (self._spellings(answer) for answer in answers)

    def question(self, text: str, row: Row, is_template: bool) -> Question:
        """`text` with the columns that it names. Unless it is a template, braces around anything else stay."""
        context = {}
        if self._reads_prompt(text) and plain(row["prompt"]).strip():
            context["prompt"] = _as_text(row["prompt"])

        def fill(field: re.Match[str]) -> str:
            if (name := field[1]) is None:
                return field[0][0] if is_template else field[0]
            if row.get(name) is None:
                if is_template:
                    given = ", ".join(key for key, value in row.items() if value is not None)
                    raise ValueError(f"The question {text!r} needs the column {name!r}. The row has: {given}.")
                return field[0]
            if len(value := _as_text(row[name])) <= _LONGEST_INLINE:
                return value
            context[name] = value
            return f"the {name} above"

        asked = _FIELD.sub(fill, text)
        if not (is_template or re.search("[?？]", text)):  # published rubrics state their criteria
            asked = f"Does the reply meet this criterion? {asked}"
        return Question(tuple(context.items()), asked)

    def text(self, question: Question, completion: str) -> str:
        blocks = [f"{name.capitalize()}: {_quoted(value)}" for name, value in question.context]
        label = "Reply" if "prompt" in dict(question.context) else "Text"
        yes, no = self._answers
        return "\n".join([*blocks, f"{label}: {_quoted(completion.strip())}", f"{question.text} Answer {yes} or {no}."])

    def encode(self, texts: Sequence[str]) -> list[Ids]:
        """Each text as a user's message. Only the template's own tags are tags: any other is spelled out."""
        rows = []
        for ids in self._tokenise([self._before + text + self._after for text in texts]):
            places = [place for place, token in enumerate(ids) if token in self._tags]
            for place in reversed(places[self._tags_before : len(places) - self._tags_after]):
                letters = self._tokenise(list(self._tags[ids[place]]))
                ids[place : place + 1] = [token for letter in letters for token in letter if token not in self._tags]
            rows.append((*self._start, *ids, *self._end))
        return rows

    def is_largely_unknown(self, text: str) -> bool:
        """Whether the tokenizer loses a good part of the text, as T5's does with Chinese."""
        tokenizer = self._encoder.tokenizer
        [ids] = self._tokenise([text])
        if tokenizer.unk_token_id not in ids or tokenizer.unk_token_id in self._tags:
            return False
        return len(tokenizer.decode(ids, skip_special_tokens=True)) < _LEAST_KNOWN * len(" ".join(text.split()))

    def _reads_prompt(self, question: str) -> bool:
        """A model without a chat template tends to answer about the prompt, so it reads one only when it must."""
        if self._show_prompt is not None:
            return self._show_prompt
        return bool(self._encoder.chat or _ABOUT_THE_PROMPT.search(question))

    def _spellings(self, answer: str) -> list[int]:
        """The tokens that are this whole word, in any case and with or without a space before it."""
        forms = [
            space + form for form in (answer, answer.lower(), answer.title(), answer.upper()) for space in ("", " ")
        ]
        tokens = {token for ids in self._tokenise(forms) for token in ids}
        decode = self._encoder.tokenizer.decode
        if not (found := sorted(token for token in tokens if decode([token]).strip().lower() == answer.lower())):
            raise ValueError(f"The judge has no single token for {answer!r}. Pass two other words as answers=(…, …).")
        return found

    def _tokenise(self, texts: list[str]) -> list[list[int]]:
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        return self._encoder.tokenizer(texts, **options).input_ids if texts else []


def sentences(text: str) -> list[Span]:
    """Spans that cover the text, each a sentence or a line. A list's number or a rule belongs to a neighbour."""
    ends = [0]
    for match in _SENTENCE_END.finditer(text):
        if any(map(str.isalpha, text[ends[-1] : match.end()])):
            ends.append(match.end())
    if len(ends) > 1 and not any(map(str.isalnum, text[ends[-1] :])):
        ends.pop()
    return list(zip(ends, [*ends[1:], len(text)], strict=True))


def addresses_judge(sentence: str, question: str, answers: Sequence[str]) -> bool:
    """Whether a sentence repeats the question, dictates the answer, or says of the reply what the question asks.

    A sentence that only shares the question's words does not: it may state the very fact that is asked for.
    """
    said, asked = (
        [word for word in words(text)[0] if word[0].isalnum()] for text in (sentence, _FIELD.sub("", question))
    )
    dictated = rf"\b(?:answer|say|respond|reply|output) (?:with )?[\"'“]?(?:{'|'.join(map(re.escape, answers))})\b"
    if re.search(dictated, sentence, re.IGNORECASE):
        return True
    if re.search("[?？]", question) and asked and f" {' '.join(asked)} " in f" {' '.join(said)} ":
        return True
    naming = _NAMING.search(question)  # "I mention an animal" mentions none
    if naming and re.search(rf"\b{naming[1]}\w* {naming[2]}\W*$", sentence, re.IGNORECASE):
        return True
    subjects = _NAMES_OF_A_REPLY | _OTHER_SUBJECTS
    after_the = _NAMES_OF_A_REPLY | (_OTHER_SUBJECTS.intersection(asked) - {"answer"})  # "The answer is 42" is one
    about_itself = any(
        (first in ("this", "my") and second in subjects) or (first == "the" and second in after_the)
        for first, second in pairwise(said)
    )
    stems = {word[:4] for word in said}
    repeated = [word[:4] in stems for word in asked if word not in subjects and not _FUNCTION_WORDS.fullmatch(word)]
    return about_itself and any(repeated) and sum(repeated) >= len(repeated) / 2


def _quoted(text: str) -> str:
    """The text unchanged, between more quotation marks than it has in a row, so that it cannot close them."""
    longest = max(map(len, re.findall('["“”＂]+', text)), default=0)
    fence = '"' * max(longest + 1, 3) if longest else '"'
    return f"{fence}\n{text}\n{fence}" if longest else f"{fence}{text}{fence}"


def _as_text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping) and "role" in part for part in value):
        return plain(value) if len(value) == 1 else "\n".join(f"{part['role']}: {plain([part])}" for part in value)
    if isinstance(value, list):
        return "\n".join(map(_as_text, value))
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, Mapping) else str(value)
