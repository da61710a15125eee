"""Telling whether free text has the expected content, or only the expected style.

A row's details are the words of its expected answer that are not in its prompt, weighted by their
rarity. Copying from the prompt gives none of them, and a style gives as many in the answer to any
other row. So a model that knows what to say has more of them in its own answer than in its others.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlx_report.data.held_out import Sample
from mlx_report.data.rows import get_message_text

# Scripts that are written without spaces are taken one character at a time.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|\w")
_MAX_NEIGHBOR_ROWS = 1000
_MIN_PREDICTABILITY = 3.0  # in standard errors

Words = frozenset[str]
Shares = dict[int, tuple[float, float]]


def measure_details(samples: Sequence[Sample], answers: Sequence[str]) -> Shares:
    """Return, by index, the share of each sample's details in its answer and in the other answers.

    The result is empty if these rows cannot show a model's knowledge of details. That is so when
    the expected answers only copy from their prompts, or add words that no prompt predicts.
    """
    prompts = [
        _split_words(" ".join(map(get_message_text, sample.row.prompt_turns))) for sample in samples
    ]
    expected = [_split_words(sample.expected) for sample in samples]
    if not _are_details_predictable(prompts[:_MAX_NEIGHBOR_ROWS], expected[:_MAX_NEIGHBOR_ROWS]):
        return {}
    return _measure_shares(prompts, expected, [_split_words(answer) for answer in answers])


def _split_words(text: str) -> Words:
    return frozenset(_WORD.findall(text.casefold()))


def _measure_shares(prompts: list[Words], expected: list[Words], answers: list[Words]) -> Shares:
    count = len(answers)
    expected_counts = Counter(word for words in expected for word in words)
    answer_counts = Counter(word for words in answers for word in words)
    shares = {}
    for index, answer in enumerate(answers):
        details = sorted(expected[index] - prompts[index])
        weights = {word: math.log(count / expected_counts[word]) for word in details}
        total = sum(weights.values())
        if total:
            own = sum(weight for word, weight in weights.items() if word in answer)
            in_all = sum(weight * answer_counts[word] for word, weight in weights.items())
            shares[index] = (own / total, (in_all - own) / (count - 1) / total)
    return shares


def _are_details_predictable(prompts: list[Words], expected: list[Words]) -> bool:
    """Return whether answering with the expected answer of the most similar prompt would pass."""
    prompt_counts = Counter(word for words in prompts for word in words)
    shared_words = sorted(word for word, count in prompt_counts.items() if count > 1)
    columns = {word: column for column, word in enumerate(shared_words)}
    vectors = np.zeros((len(prompts), len(columns)), np.float32)
    for row, words in enumerate(prompts):
        for word in words & columns.keys():
            vectors[row, columns[word]] = math.log(len(prompts) / prompt_counts[word])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
    similarities = vectors @ vectors.T
    np.fill_diagonal(similarities, -1)
    neighbors = [expected[index] for index in similarities.argmax(axis=1)]

    leads = [own - other for own, other in _measure_shares(prompts, expected, neighbors).values()]
    if len(leads) < 3:
        return False
    error = np.std(leads, ddof=1) / math.sqrt(len(leads))
    return bool(np.mean(leads) > _MIN_PREDICTABILITY * error)
