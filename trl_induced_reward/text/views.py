"""Views: functions that turn a data set's row into the prompt that one model reads."""

from dataclasses import dataclass

from ..protocols import Row, Text, View
from .messages import as_messages, fill, plain, template_fields


@dataclass(frozen=True)
class TemplateView:
    """Applies a template and a system prompt. In a conversation, the template rewrites the last user message."""

    template: str | None = None
    system_prompt: str | None = None

    def __post_init__(self) -> None:
        for template in (self.template, self.system_prompt):
            if "completion" in template_fields(template or ""):
                raise ValueError(
                    f"The template {template!r} has {{completion}}, but a template is read before the completion that "
                    "is scored. Write {reference} for the data set's own answer. To ask a model a question about the "
                    "completion, use JudgeReward."
                )

    def __call__(self, row: Row) -> Text:
        prompt = row["prompt"]
        plain(prompt)
        if self.template is not None and isinstance(prompt, str):
            prompt = fill(self.template, row)
        elif self.template is not None:
            last = max((i for i, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1)
            content = fill(self.template, {**row, "prompt": plain([prompt[last]])})
            prompt = [*prompt[:last], {**prompt[last], "content": content}, *prompt[last + 1 :]]
        if self.system_prompt is not None:
            system = {"role": "system", "content": fill(self.system_prompt, row)}
            prompt = [system, *(message for message in as_messages(prompt) if message["role"] != "system")]
        return prompt


@dataclass(frozen=True)
class WithoutPrompt:
    """Replaces the prompt that `view` gives with an empty user message. Only the system message stays."""

    view: View

    def __call__(self, row: Row) -> Text:
        seen = self.view(row)
        return "" if isinstance(seen, str) else [*(m for m in seen if m["role"] == "system"), *as_messages("")]


@dataclass(frozen=True)
class Unfilled:
    """The prompt that `view` gives when the row's texts are empty. A template's own words stay."""

    view: View

    def __call__(self, row: Row) -> Text:
        if not isinstance(self.view, TemplateView):  # another view may need the row's values
            return WithoutPrompt(self.view)(row)
        emptied = {name: "" if isinstance(value, str | list) else value for name, value in row.items()}
        return self.view({**emptied, "prompt": WithoutPrompt(TemplateView())(row)})
