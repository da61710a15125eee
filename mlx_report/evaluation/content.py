"""Testing whether free text has the expected content, or only the expected style.

There are two measures, in which words are weighted by their rarity.

- Details are the words of an expected answer that are not in its prompt. A model that has learned
  only a style uses them just as often in its answers to other rows.
- Grounding is the share of an answer that is taken from its prompt. Where the expected answers
  mostly restate their prompts, a model that makes up its facts has less of it than they have.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from mlx_report.data.held_out import Sample
from mlx_report.data.rows import get_message_text
from mlx_report.evaluation.built_in_scorers import UNSPACED_SCRIPTS

# Scripts that are written without spaces are taken one character at a time.
_WORD = re.compile(rf"[^\W{UNSPACED_SCRIPTS}]+|\w")
_MAX_NEIGHBOR_ROWS = 1000
_MIN_PREDICTABILITY = 3.0  # in standard errors
_MIN_EXPECTED_GROUNDING = 0.5

Words = frozenset[str]
Shares = dict[int, tuple[float, float]]


def measure_details(samples: Sequence[Sample], answers: Sequence[str]) -> Shares:
    """Return, by index, the share of each sample's details in its answer and in the other answers.

    The result is empty if these rows cannot show a model's knowledge of details. That is so when
    the expected answers only copy from their prompts, or add words that no prompt predicts.
    """
    prompts = [_split_prompt(sample) for sample in samples]
    expected = [_split_words(sample.expected) for sample in samples]
    if not _are_details_predictable(prompts[:_MAX_NEIGHBOR_ROWS], expected[:_MAX_NEIGHBOR_ROWS]):
        return {}
    return _measure_shares(prompts, expected, [_split_words(answer) for answer in answers])


def measure_grounding(samples: Sequence[Sample], answers: Sequence[str]) -> Shares:
    """Return, by index, the grounding of each sample's answer and of its expected answer.

    The result is empty unless the expected answers are mostly taken from their prompts.
    """
    prompts = [_split_prompt(sample) for sample in samples]
    expected = _measure_copying(prompts, [sample.expected for sample in samples])
    if np.mean(expected) < _MIN_EXPECTED_GROUNDING:
        return {}
    return dict(enumerate(zip(_measure_copying(prompts, answers), expected, strict=True)))


def _measure_copying(prompts: list[Words], answers: Sequence[str]) -> list[float]:
    """Return the share of each answer's words that is in its prompt, less that in other prompts."""
    no_words: list[Words] = [frozenset()] * len(answers)
    shares = _measure_shares(no_words, [_split_words(answer) for answer in answers], prompts)
    pairs = (shares.get(index, (0.0, 0.0)) for index in range(len(answers)))
    return [own - other for own, other in pairs]


def _split_prompt(sample: Sample) -> Words:
    return _split_words(" ".join(map(get_message_text, sample.row.prompt_turns)))


def _split_words(text: str) -> Words:
    return frozenset(_WORD.findall(text.casefold()))


def _measure_shares(excluded: list[Words], sought: list[Words], texts: list[Words]) -> Shares:
    """Return the share of each row's sought words in its own text, and the mean in the others."""
    count = len(texts)
    sought_counts = Counter(word for words in sought for word in words)
    text_counts = Counter(word for words in texts for word in words)
    shares = {}
    for index, text in enumerate(texts):
        words = sorted(sought[index] - excluded[index])
        weights = {word: math.log(count / sought_counts[word]) for word in words}
        total = sum(weights.values())
        if total:
            own = sum(weight for word, weight in weights.items() if word in text)
            in_all = sum(weight * text_counts[word] for word, weight in weights.items())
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
