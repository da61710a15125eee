"""How the model of some examples has to be prompted, by whoever uses it."""

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.rows import get_message_text
from mlx_report.runs.results import PromptUsage

_THINKING_OFF = {"enable_thinking": False}


def infer_usage(
    examples: list[TokenizedSample], template: ChatTemplate, answer_after: str | None
) -> PromptUsage:
    questions = [each for each in examples if each.has_prompt_and_answer]
    extra_stops = template.stop_tokens - set(template.tokenizer.eos_token_ids)
    is_text = any(each.row.text is not None for each in examples)
    chats = [] if is_text else questions
    return PromptUsage(
        is_text=is_text,
        answer_after=answer_after or None,
        has_system_prompt=any(each.row.turns[0]["role"] == "system" for each in chats),
        has_tools=any(each.row.tools for each in chats),
        template_options=infer_template_options(chats[0], template) if chats else None,
        extra_stops=tuple(template.tokenizer.decode([token]) for token in sorted(extra_stops)),
    )


def infer_template_options(
    question: TokenizedSample, template: ChatTemplate
) -> dict[str, bool] | None:
    """Thinking is off if the row goes straight to its answer, and the template would not."""
    row = question.row
    usual = template.encode_prompt(row.prompt_turns, row.tools)
    without = template.encode_prompt(row.prompt_turns, row.tools, **_THINKING_OFF)
    is_off = without != usual and question.all_tokens[: len(without)] == without
    return _THINKING_OFF if is_off else None


def build_generate_flags(
    examples: list[TokenizedSample], template: ChatTemplate, usage: PromptUsage
) -> list[str]:
    """Those that ask the shortest held-out question."""
    questions = [each for each in examples if each.has_prompt_and_answer]
    if not questions:
        return usage.flags()
    question = min(questions, key=lambda each: len(each.prompt_tokens))
    limit = ["--max-tokens", str(2 * len(question.answer_tokens))] * (
        len(question.answer_tokens) > 50
    )
    *earlier, last = question.row.prompt_turns
    if usage.is_text:
        return [*limit, *usage.flags(question.prompt.rstrip(" "))]
    system = "".join(map(get_message_text, earlier))
    has_flags = [each["role"] for each in earlier] in ([], ["system"]) and system.isprintable()
    if has_flags and last["role"] == "user" and not question.row.tools:
        return [*limit, *usage.flags(question.prompt, system)]
    # No flag gives tools or earlier turns, so the prompt goes as the template wrote it.
    tokenizer = template.tokenizer
    written = tokenizer.decode(question.prompt_tokens[len(tokenizer.encode("")) :])
    return [*limit, *PromptUsage(is_text=True, extra_stops=usage.extra_stops).flags(written)]
