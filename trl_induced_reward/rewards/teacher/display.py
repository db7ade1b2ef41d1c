"""Shows scored tokens and sentences, as HTML or in a terminal. Every colour comes with its number."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

from rich.text import Text as StyledText

from ...text.messages import printable
from .scored import JudgedCompletion, ScoredCompletion

# Each background colour, with the least cost in logits that gets it.
_SHADES = [(6.0, "#f59a8c"), (3.0, "#fcc58f"), (0.5, "#fdf0b5"), (0.0, "#e9f1ec")]
_LEGEND = (
    "Under each token is its advantage: 0 for the reward model's own first choice, lower for worse tokens. "
    "Below that is what the model would have written instead."
)
# Each background colour, with the least change in a judge's score that gets it.
_CHANGE_SHADES = [(0.3, "#8fd6a4"), (0.05, "#d3efdb"), (-0.05, "#eeeeee"), (-0.3, "#fcc58f"), (-1.0, "#f59a8c")]
_TERMINAL_LEGEND = "A costly token is followed by [its advantage → the reward model's first choice]."
_JUDGED_LEGEND = "After each sentence is its change to the score, which starts at 0. Then come the judge's answers."
_PAGE_STYLE = (
    "body{font:16px/1.45 system-ui,sans-serif;max-width:62rem;margin:1.5rem auto;padding:0 1rem;color:#1c2024}"
    "h1{font-size:1.4rem;margin:0}section{border-top:1px solid #d5d9de;padding:.7rem 0}"
    "p{margin:.3rem 0;white-space:pre-wrap;overflow-wrap:anywhere}"
)


class _Piece(NamedTuple):
    text: str
    advantage: float
    instead: str
    colour: str


def _pieces(scored: ScoredCompletion) -> Iterator[_Piece]:
    """Tokens that hold bytes of one character are shown as one piece."""
    merged: list[tuple[str, float, str]] = []
    shown = 0
    for token, (start, end), advantage, choice in zip(
        scored.tokens, scored.spans, scored.advantages, scored.first_choices, strict=True
    ):
        if merged and start < end <= shown:
            merged[-1] = (merged[-1][0], merged[-1][1] + advantage, merged[-1][2])
            continue
        merged.append((scored.text[shown:end] if end > start else token, advantage, choice))
        shown = max(shown, end)
    for text, advantage, choice in merged:
        colour = next((colour for cost, colour in _SHADES if -advantage >= cost), _SHADES[-1][1])
        instead = printable(choice).strip() or "␣"
        differs = advantage < -0.05 and instead != text.strip()
        yield _Piece(printable(text), advantage, instead if differs else "", colour)


def _figure(advantage: float) -> str:
    return f"{advantage:.1f}".replace("-0.0", "0").replace("0.0", "0") if advantage > -10 else f"{advantage:.0f}"


def legend(scored: ScoredCompletion | JudgedCompletion, in_terminal: bool = False) -> str:
    if isinstance(scored, JudgedCompletion):
        return _JUDGED_LEGEND
    return _TERMINAL_LEGEND if in_terminal else _LEGEND


def html_fragment(scored: ScoredCompletion | JudgedCompletion) -> str:
    if isinstance(scored, JudgedCompletion):
        return _judged_html(scored)
    cells = "".join(
        f'<span style="background:{piece.colour};color:#1c2024;padding:2px 5px;border-radius:4px;text-align:center">'
        f'<span style="display:block;white-space:pre">{escape(piece.text.strip() or "␣")}</span>'
        f'<small style="display:block">{_figure(piece.advantage)}</small>'
        f'<small style="display:block;font-style:italic;min-height:1.4em">{escape(piece.instead)}</small></span>'
        for piece in _pieces(scored)
    )
    return f'<div style="display:flex;flex-wrap:wrap;gap:3px">{cells}</div><p>Score <b>{scored.score:.2f}</b></p>'


def html_page(title: str, rows: Sequence[tuple[str, ScoredCompletion | JudgedCompletion]]) -> str:
    """A page of prompts, each with its completion."""
    sections = "".join(
        f"<section><p><b>Prompt</b> {escape(prompt)}</p>{html_fragment(scored)}</section>" for prompt, scored in rows
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{_PAGE_STYLE}</style>"
        f"<h1>{escape(title)}</h1><p>{legend(rows[0][1]) if rows else ''}</p>{sections}</html>\n"
    )


def terminal_text(prompt: str, scored: ScoredCompletion | JudgedCompletion) -> StyledText:
    """Each costly token is followed by `[advantage → first choice]`."""
    line = StyledText.assemble(("Prompt ", "bold"), printable(prompt), "\n")
    if isinstance(scored, JudgedCompletion):
        return line.append(_judged_terminal_text(scored))
    for piece in _pieces(scored):
        line.append(piece.text, f"#000000 on {piece.colour}")
        if piece.advantage < -0.05:
            line.append(f"[{_figure(piece.advantage)}{piece.instead and ' → '}{piece.instead}]", "dim")
    return line.append(f"\nScore {scored.score:.2f}\n", "bold")


def _judged_html(judged: JudgedCompletion) -> str:
    text = "".join(
        f'<span style="background:{colour};color:#1c2024;border-radius:4px">{escape(sentence)}'
        f"<small> <b>{change}</b> </small></span>"
        for sentence, change, colour in _sentences(judged)
    )
    answers = "".join(f"<br>{escape(line)}" for line in _answers(judged))
    return f'<p style="white-space:pre-wrap">{text}</p><p>Score <b>{judged.score:.2f}</b>{answers}</p>'


def _judged_terminal_text(judged: JudgedCompletion) -> StyledText:
    line = StyledText()
    for sentence, change, colour in _sentences(judged):
        line.append(sentence, f"#000000 on {colour}").append(f"[{change}]", "dim")
    line.append(f"\nScore {judged.score:.2f}\n", "bold")
    return line.append("".join(f"  {answer}\n" for answer in _answers(judged)))


def _sentences(judged: JudgedCompletion) -> Iterator[tuple[str, str, str]]:
    """Each sentence with its change to the score, and its colour."""
    for (start, end), change in zip(judged.spans, judged.credits, strict=True):
        colour = next((colour for least, colour in _CHANGE_SHADES if change >= least), _CHANGE_SHADES[-1][1])
        yield printable(judged.text[start:end]), f"{change:+.2f}", colour


def _answers(judged: JudgedCompletion) -> Iterator[str]:
    for question, yes in judged.answers.items():
        answer = "no answer" if yes is None else f"grade {yes:.2f}" if judged.is_graded else f"{yes:.0%} yes"
        yield f"{answer}, weight {judged.weights[question]:g}: {printable(question)}"
