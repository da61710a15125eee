"""How a fine-tuned model has to be prompted, inferred from the samples that it was trained for."""

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import TokenizedSample
from mlx_report.data.rows import get_message_text
from mlx_report.runs.results import PromptUsage

_THINKING_OFF = {"enable_thinking": False}
_LONG_ANSWER_TOKENS = 50  # half of the default limit of `mlx_lm.generate`


def infer_usage(
    samples: list[TokenizedSample], template: ChatTemplate, answer_after: str | None
) -> PromptUsage:
    """Infer the prompt format, template options and stop tokens that the samples call for."""
    is_text = any(sample.row.text is not None for sample in samples)
    chats = [] if is_text else [sample for sample in samples if sample.has_prompt_and_answer]
    extra_stops = template.stop_tokens - set(template.tokenizer.eos_token_ids)
    return PromptUsage(
        is_text=is_text,
        answer_after=answer_after or None,
        has_system_prompt=any(chat.row.turns[0]["role"] == "system" for chat in chats),
        has_tools=any(chat.row.tools for chat in chats),
        template_options=infer_template_options(chats[0], template) if chats else None,
        extra_stops=tuple(template.tokenizer.decode([token]) for token in sorted(extra_stops)),
    )


def infer_template_options(
    sample: TokenizedSample, template: ChatTemplate
) -> dict[str, bool] | None:
    """Return the option that turns thinking off if the sample was rendered that way, else None."""
    row = sample.row
    # mlx-lm's default depends on the tokenizer, and that of other servers is to think.
    with_thinking = template.encode_prompt(row.prompt_turns, row.tools, enable_thinking=True)
    without_thinking = template.encode_prompt(row.prompt_turns, row.tools, **_THINKING_OFF)
    starts_without = sample.all_tokens[: len(without_thinking)] == without_thinking
    if without_thinking != with_thinking and starts_without:
        return _THINKING_OFF
    return None


def build_generate_flags(
    samples: list[TokenizedSample], template: ChatTemplate, usage: PromptUsage
) -> list[str]:
    """Build the `mlx_lm.generate` flags that send the shortest held-out prompt."""
    with_prompts = [sample for sample in samples if sample.has_prompt_and_answer]
    if not with_prompts:
        return usage.flags()
    shortest = min(with_prompts, key=lambda sample: len(sample.prompt_tokens))
    flags = []
    if len(shortest.answer_tokens) > _LONG_ANSWER_TOKENS:
        flags = ["--max-tokens", str(2 * len(shortest.answer_tokens))]
    if usage.is_text:
        return flags + usage.flags(shortest.prompt.rstrip(" "))

    *earlier_turns, last_turn = shortest.row.prompt_turns
    system_prompt = "".join(map(get_message_text, earlier_turns))
    is_single_turn = [turn["role"] for turn in earlier_turns] in ([], ["system"])
    is_plain = system_prompt.isprintable() and not shortest.row.tools
    if is_single_turn and is_plain and last_turn["role"] == "user":
        return flags + usage.flags(shortest.prompt, system_prompt)

    # No flag passes tools or earlier turns, so send the prompt as the template rendered it.
    tokenizer = template.tokenizer
    rendered = tokenizer.decode(shortest.prompt_tokens[len(tokenizer.encode("")) :])
    return flags + PromptUsage(is_text=True, extra_stops=usage.extra_stops).flags(rendered)
