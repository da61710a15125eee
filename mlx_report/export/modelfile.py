"""Generate an Ollama Modelfile, so that Ollama prompts the model as in training, not by a guess."""

import json
import re
from typing import NamedTuple

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.rows import Message
from mlx_report.runs.results import PromptUsage

MODELFILE = "Modelfile"
_DEFAULT_CONTEXT_SIZE = 4096  # Ollama's own, on a small machine

# Placeholders for the messages of a chat. They occur in no chat template.
_SYSTEM = "Sqx"
_FIRST_PROMPT = "Uqx"
_FIRST_ANSWER = "Aqx"
_SECOND_PROMPT = "Vqx"
_PLACEHOLDER_ROLES = {
    _SYSTEM: "system",
    _FIRST_PROMPT: "user",
    _FIRST_ANSWER: "assistant",
    _SECOND_PROMPT: "user",
}


class ModelfileError(Exception):
    """No Modelfile can reproduce the model's prompts. The message says why."""


class _TemplateParts(NamedTuple):
    """The fixed text that a chat template puts around the messages.

    Attributes:
        without_system: What precedes the first prompt if there is no system message.
        before_final_answer: What follows the last prompt, and so starts the generation.
    """

    before_system: str
    after_system: str
    without_system: str
    before_earlier_answer: str
    after_earlier_answer: str
    before_final_answer: str

    def render(self, messages: list[Message]) -> str:
        """Return the prompt that Ollama would build for these messages from `to_go_template`."""
        system = "\n\n".join(
            message["content"] for message in messages if message["role"] == "system"
        )
        text = self.before_system + system + self.after_system if system else self.without_system
        for position, message in enumerate(messages, 1):
            if message["role"] == "user":
                is_last = position == len(messages)
                suffix = self.before_final_answer if is_last else self.before_earlier_answer
                text += message["content"] + suffix
            elif message["role"] == "assistant":
                text += message["content"] + self.after_earlier_answer
        return text

    def to_go_template(self) -> str:
        """Return the chat template in Go's template syntax, which Ollama uses."""
        quoted = _TemplateParts(*map(_quote_for_go_template, self))
        return (
            f"{{{{ if .System }}}}{quoted.before_system}{{{{ .System }}}}{quoted.after_system}"
            f"{{{{ else }}}}{quoted.without_system}{{{{ end }}}}\n"
            "{{- range $at, $turn := .Messages }}\n"
            '{{- if eq .Role "user" }}{{ .Content }}\n'
            f"{{{{- if eq (len (slice $.Messages $at)) 1 }}}}{quoted.before_final_answer}"
            f"{{{{ else }}}}{quoted.before_earlier_answer}{{{{ end }}}}\n"
            '{{- else if eq .Role "assistant" }}{{ .Content }}'
            f"{quoted.after_earlier_answer}\n"
            "{{- end }}{{ end }}"
        )


def _quote_for_go_template(text: str) -> str:
    """Quote text, so that none of it is read as template or Modelfile syntax."""
    if not text:
        return ""
    return f"{{{{ {json.dumps(text, ensure_ascii=False)} }}}}"


def render_modelfile(
    gguf_file: str,
    template: ChatTemplate,
    usage: PromptUsage,
    samples: list[TokenizedSample],
    context_size: int = 0,
) -> str:
    """Return the text of a Modelfile for a GGUF file, with the model's template and stop tokens.

    Args:
        context_size: The tokens that a request may need. Ollama silently truncates longer prompts.

    Raises:
        ModelfileError: Ollama would not give each of the samples the prompt that training did.
    """
    tokenizer = template.tokenizer
    if usage.has_tools:
        raise ModelfileError("the prompts include tools")
    if usage.is_text or not tokenizer.has_chat_template:
        go_template = "{{ .Prompt }}"
    else:
        go_template = _convert_chat_template(template, usage, samples)
    lines = [f"FROM ./{gguf_file}", f'TEMPLATE """{go_template}"""']
    for token in sorted(template.stop_tokens):
        stop = tokenizer.decode([token])
        if stop.isprintable() and '"' not in stop:
            lines.append(f'PARAMETER stop "{stop}"')
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]  # As in the evaluation.
    lines.append(f"PARAMETER num_ctx {max(context_size, _DEFAULT_CONTEXT_SIZE)}")
    return "\n".join(lines) + "\n"


def _convert_chat_template(
    template: ChatTemplate, usage: PromptUsage, samples: list[TokenizedSample]
) -> str:
    """Convert a chat template to Go's syntax, and check that the samples' prompts stay the same."""
    tokenizer = template.tokenizer
    try:
        parts = _split_chat_template(template, usage)
    except Exception as error:  # A chat template can raise anything.
        raise ModelfileError("the chat template does not accept a plain chat") from error
    for sample in samples:
        # Most templates trim each message, and Ollama's cannot.
        messages: list[Message] = [
            {**message, "content": str(message["content"]).strip()}
            for message in sample.row.prompt_turns
        ]
        training_tokens = template.encode_prompt(messages, **usage.template_options or {})
        if tokenizer.encode(parts.render(messages)) != training_tokens:
            raise ModelfileError("the chat template does more than add fixed text around each turn")
    return parts.to_go_template()


def _split_chat_template(template: ChatTemplate, usage: PromptUsage) -> _TemplateParts:
    """Find a chat template's fixed text, by rendering chats of placeholders."""
    # The tokenizer puts this before any text by itself, and so will Ollama's.
    automatic_prefix = template.tokenizer.decode(template.tokenizer.encode(""))
    options = usage.template_options or {}

    def split_around(*placeholders: str) -> list[str]:
        messages: list[Message] = [
            {"role": _PLACEHOLDER_ROLES[placeholder], "content": placeholder}
            for placeholder in placeholders
        ]
        text = template.render(messages, add_generation_prompt=True, **options)
        return re.split("|".join(placeholders), text.removeprefix(automatic_prefix))

    opening, before_earlier_answer, after_earlier_answer, before_final_answer = split_around(
        _FIRST_PROMPT, _FIRST_ANSWER, _SECOND_PROMPT
    )
    try:
        before_system, after_system, _ = split_around(_SYSTEM, _FIRST_PROMPT)
    except Exception:  # The template has no system role, so that text starts the first prompt.
        before_system = opening
        after_system = "\n\n"
    return _TemplateParts(
        before_system=before_system,
        after_system=after_system,
        without_system=opening,
        before_earlier_answer=before_earlier_answer,
        after_earlier_answer=after_earlier_answer,
        before_final_answer=before_final_answer,
    )
