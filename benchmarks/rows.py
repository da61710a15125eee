"""Random chats for the benchmarks."""

import json
import random
from pathlib import Path

WORDS = "please read each line and then say which team should take the case today".split()


def write_random_chats(folder, *, answer_words, **sizes):
    """Write splits of chats whose answer repeats the first word of a short prompt."""
    draw = random.Random(0)
    Path(folder).mkdir()
    for split, count in sizes.items():
        with Path(folder, f"{split}.jsonl").open("w") as file:
            for _ in range(count):
                prompt = draw.choices(WORDS, k=draw.randint(5, 9))
                answer = [prompt[0], *draw.choices(WORDS, k=answer_words - 1)]
                turns = [
                    {"role": "user", "content": " ".join(prompt)},
                    {"role": "assistant", "content": " ".join(answer)},
                ]
                print(json.dumps({"messages": turns}), file=file)
