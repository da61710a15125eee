"""A scorer that asks a language model whether an answer is right.

Start any server with OpenAI's interface, such as `mlx_lm.server --model JUDGE`, and then run:

    mlx_report eval adapters --scorer examples/llm_judge.py:judge

The prompts and answers are sent to JUDGE_URL. Scoring begins once the fine-tuned model is unloaded,
so the judge has the machine to itself. Each distinct answer is sent once. If a request fails or the
reply is not a grade, that row is reported as unscored, and is excluded for the base model too.
"""

import json
import os
import urllib.request

URL = os.environ.get("JUDGE_URL", "http://localhost:8080/v1")
MODEL = "default_model"  # mlx_lm.server's name for the model that it was started with
INSTRUCTION = """Grade an answer against the reference. Wording does not matter; the facts do.

Question: {prompt}
Reference: {expected}
Answer: {answer}

Reply with one word: correct or incorrect."""


def judge(prompt, expected, answer):
    """Ask the judge whether the answer is right. Raise if its reply is not a grade."""
    message = INSTRUCTION.format(prompt=prompt, expected=expected, answer=answer)
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": message}],
        "temperature": 0,
        "max_tokens": 8,
    }
    request = urllib.request.Request(
        f"{URL}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request, timeout=120) as response:
        reply = json.load(response)["choices"][0]["message"]["content"]
    grade = reply.strip(" \n.*").lower()
    if grade not in ("correct", "incorrect"):
        raise ValueError(f"the judge replied {reply!r}")
    return grade == "correct"
