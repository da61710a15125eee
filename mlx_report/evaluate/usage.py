"""How the model of an exam has to be prompted, by whoever uses it."""

import json

from ..data.examples import Example
from ..data.rows import text_of
from ..data.template import Template
from ..judge.shipment import Usage
from .exam import Exam

_THINKING_OFF = {"enable_thinking": False}


def usage_of(exam: Exam) -> Usage:
    template, examples = exam.template, exam.examples
    questions = [each for each in examples if each.is_question]
    extra_stops = template.stops - set(template.tokenizer.eos_token_ids)
    is_text = any(each.row.text is not None for each in examples)
    chats = [] if is_text else questions
    return Usage(
        is_text=is_text,
        answer_after=exam.source.answer_after or None,
        has_system_prompt=any(each.row.turns[0]["role"] == "system" for each in chats),
        has_tools=any(each.row.tools for each in chats),
        template_options=options_as_trained(chats[0], template) if chats else None,
        extra_stops=tuple(template.tokenizer.decode([token]) for token in sorted(extra_stops)),
    )


def options_as_trained(question: Example, template: Template) -> dict[str, bool] | None:
    """Thinking is off if the row goes straight to its answer, and the template would not."""
    row = question.row
    usual = template.asking(row.asked, row.tools)
    without = template.asking(row.asked, row.tools, **_THINKING_OFF)
    is_off = without != usual and question.whole[: len(without)] == without
    return _THINKING_OFF if is_off else None


def generate_flags(usage: Usage, prompt: str, system: str | None = None) -> list[str]:
    """Those of `mlx_lm.generate`."""
    flags = ["--ignore-chat-template"] if usage.is_text else []
    flags += ["--system-prompt", system] if system else []
    if usage.template_options:
        flags += ["--chat-template-config", json.dumps(usage.template_options)]
    flags += ["--extra-eos-token", *usage.extra_stops] if usage.extra_stops else []
    return [*flags, "--prompt", prompt.replace("\n", "\\n")]  # It reads the escape.


def example_flags(exam: Exam, usage: Usage) -> list[str]:
    """Those that ask the shortest held-out question."""
    questions = [each for each in exam.examples if each.is_question]
    if not questions:
        return generate_flags(usage, "Hello")
    question = min(questions, key=lambda each: len(each.prompt_tokens))
    limit = ["--max-tokens", str(2 * len(question.answer_tokens))] * (
        len(question.answer_tokens) > 50
    )
    *earlier, last = question.row.asked
    if usage.is_text:
        return [*limit, *generate_flags(usage, question.prompt.rstrip(" "))]
    system = "".join(map(text_of, earlier))
    has_flags = [each["role"] for each in earlier] in ([], ["system"]) and system.isprintable()
    if has_flags and last["role"] == "user" and not question.row.tools:
        return [*limit, *generate_flags(usage, question.prompt, system)]
    # No flag gives tools or earlier turns, so the prompt goes as the template wrote it.
    tokenizer = exam.template.tokenizer
    written = tokenizer.decode(question.prompt_tokens[len(tokenizer.encode("")) :])
    return [*limit, *generate_flags(Usage(is_text=True, extra_stops=usage.extra_stops), written)]
