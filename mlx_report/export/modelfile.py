"""A Modelfile, with which Ollama prompts a model as it was trained, and not as it guesses."""

import json
import re
from typing import NamedTuple

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.rows import Message
from mlx_report.runs.results import PromptUsage

MODELFILE = "Modelfile"
_SYSTEM, _FIRST, _EARLIER, _SECOND = "Sqx", "Uqx", "Aqx", "Vqx"  # in no template


class NoModelfile(Exception):
    """Its message says why none can be written."""


class _Pieces(NamedTuple):
    """A chat template's own text, by what it comes between."""

    before_system: str
    after_system: str
    without_system: str  # before the first prompt
    before_an_earlier_answer: str
    after_an_earlier_answer: str
    before_the_answer: str

    def prompt(self, turns: list[Message]) -> str:
        """What Ollama makes of `as_go`."""
        system = "\n\n".join(each["content"] for each in turns if each["role"] == "system")
        text = self.before_system + system + self.after_system if system else self.without_system
        for at, turn in enumerate(turns, 1):
            if turn["role"] == "user":
                last = at == len(turns)
                text += turn["content"] + (
                    self.before_the_answer if last else self.before_an_earlier_answer
                )
            elif turn["role"] == "assistant":
                text += turn["content"] + self.after_an_earlier_answer
        return text

    def as_go(self) -> str:
        own = _Pieces(*map(_quoted, self))
        return (
            f"{{{{ if .System }}}}{own.before_system}{{{{ .System }}}}{own.after_system}"
            f"{{{{ else }}}}{own.without_system}{{{{ end }}}}\n"
            "{{- range $at, $turn := .Messages }}\n"
            '{{- if eq .Role "user" }}{{ .Content }}\n'
            f"{{{{- if eq (len (slice $.Messages $at)) 1 }}}}{own.before_the_answer}"
            f"{{{{ else }}}}{own.before_an_earlier_answer}{{{{ end }}}}\n"
            '{{- else if eq .Role "assistant" }}{{ .Content }}'
            f"{own.after_an_earlier_answer}\n"
            "{{- end }}{{ end }}"
        )


def _quoted(text: str) -> str:
    """So that nothing in it is taken for the syntax of a template, or of the Modelfile."""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}" if text else ""


def modelfile(
    gguf: str, template: ChatTemplate, usage: PromptUsage, questions: list[TokenizedSample]
) -> str:
    """Raises NoModelfile unless it gives each of the questions the prompt that training did."""
    tokenizer = template.tokenizer
    if usage.has_tools:
        raise NoModelfile("its prompts have tools")
    is_text = usage.is_text or not tokenizer.has_chat_template
    text = "{{ .Prompt }}" if is_text else _checked(template, usage, questions).as_go()
    stops = [tokenizer.decode([token]) for token in sorted(template.stop_tokens)]
    lines = [f"FROM ./{gguf}", f'TEMPLATE """{text}"""']
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]  # as it was scored
    return "\n".join(lines) + "\n"


def _checked(
    template: ChatTemplate, usage: PromptUsage, questions: list[TokenizedSample]
) -> _Pieces:
    tokenizer = template.tokenizer
    try:
        pieces = _pieces_of(template, usage, tokenizer.decode(tokenizer.encode("")))
    except Exception as error:  # A chat template can raise anything.
        raise NoModelfile("its chat template does not take a plain chat") from error
    for question in questions:
        # Most templates trim a turn, and Ollama's cannot.
        asked = [
            {**turn, "content": str(turn["content"]).strip()} for turn in question.row.prompt_turns
        ]
        as_trained = template.encode_prompt([*asked], **usage.template_options or {})
        if tokenizer.encode(pieces.prompt([*asked])) != as_trained:
            raise NoModelfile("its chat template does more than put text around each turn")
    return pieces


def _pieces_of(template: ChatTemplate, usage: PromptUsage, start: str) -> _Pieces:
    """`start` is what the tokenizer puts before any text by itself, as Ollama's will."""

    def between(*contents: str) -> list[str]:
        roles = {_SYSTEM: "system", _EARLIER: "assistant"}
        turns: list[Message] = [{"role": roles.get(c, "user"), "content": c} for c in contents]
        text = template.render(turns, add_generation_prompt=True, **usage.template_options or {})
        return re.split("|".join(contents), text.removeprefix(start))

    opening, before_earlier, after_earlier, asking = between(_FIRST, _EARLIER, _SECOND)
    try:
        before_system, after_system, _ = between(_SYSTEM, _FIRST)
    except Exception:  # It has no such role, so a system prompt leads the first turn.
        before_system, after_system = opening, "\n\n"
    return _Pieces(before_system, after_system, opening, before_earlier, after_earlier, asking)
