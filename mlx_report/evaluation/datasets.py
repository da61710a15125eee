"""The held-out samples that models are evaluated on, and how they are chosen."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import HeldOutSplit, TokenizedSample
from mlx_report.data.labels import find_labels
from mlx_report.data.leaks import RowHashes, find_leaked_indices, hash_rows, hash_source
from mlx_report.data.rows import Row
from mlx_report.data.splits import NoHeldOutDataError, read_split, sample_training_rows
from mlx_report.evaluation.baselines import FewShotPrompt, find_shuffle_partners, with_other_prompt
from mlx_report.evaluation.usage import infer_usage
from mlx_report.integrations.mlx_lm.data import RowFormat, SplitSource
from mlx_report.runs.results import BaselineSetup, PromptUsage
from mlx_report.utils.config import hash_json
from mlx_report.utils.formatting import format_count
from mlx_report.utils.messages import UsageError, warn
from mlx_report.utils.metrics import TrainingMode
from mlx_report.utils.training_config import TrainingConfig

_DEFAULT_MAX_LENGTH = 2048  # as in mlx-lm
_TRAINING_SAMPLES = 100

Split = TypeVar("Split")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which rows to evaluate on: by default the training's test set, or else its validation set.

    Attributes:
        examples: How many rows to take. -1 takes all.
    """

    data: str | None = None
    split: str | None = None
    examples: int = 500

    def read(
        self, training_config: TrainingConfig, read_split_named: Callable[[str], Split | None]
    ) -> Split:
        """Read the selected split. Raises NoHeldOutDataError if there is none."""
        for name in [self.split] if self.split else ["test", "valid"]:
            split = read_split_named(name)
            if split is not None:
                return split
        if training_config.data and Path(training_config.data).is_file():
            raise NoHeldOutDataError(f"{training_config.data} has no rows")
        files = f"{self.split}.jsonl" if self.split else "test.jsonl or valid.jsonl"
        problem = "the data path was not recorded"
        if training_config.data:
            problem = f"{training_config.data} has no {files}"
        raise NoHeldOutDataError(
            f"{problem}. Pass --data with a data file, or a folder that contains {files}"
        )


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """Held-out text samples, tokenized for one model, and the inputs of their baselines.

    Attributes:
        source: The split that the samples were chosen from.
        training: Some of the training rows, for the few-shot prompt and the choice of a scorer.
        trained: The hashes of all the rows that were trained on.
        left_out: How many rows of the split are excluded because they were trained on.
        checksum: Identifies all the rows of the split.
    """

    source: SplitSource
    samples: list[Any]
    template: ChatTemplate
    training_config: TrainingConfig
    training: list[Row]
    trained: list[RowHashes]
    left_out: int = 0
    checksum: str | None = None

    @property
    def training_mode(self) -> TrainingMode:
        """What the rows' format is for: supervised answers, preference pairs or rewards."""
        return RowFormat(self.source.rows).training_mode

    @property
    def is_masked(self) -> bool:
        """Whether prompts are excluded from the loss."""
        return any(sample.num_masked for sample in self.samples)

    @property
    def max_length(self) -> int:
        """The length limit of a row, in tokens."""
        return _get_max_length(self.training_config)

    @functools.cached_property
    def usage(self) -> PromptUsage:
        """How a model that was trained on such samples has to be prompted."""
        return infer_usage(self.samples, self.template, self.source.answer_after)

    @functools.cached_property
    def _with_prompts(self) -> list[Any]:
        return [
            sample for sample in self.samples if sample.has_prompt_and_answer and not sample.leaked
        ]

    @functools.cached_property
    def questions(self) -> list[Any]:
        """One sample for each assistant turn, without the leaked ones unless all are leaked."""
        samples = self._with_prompts or [
            sample for sample in self.samples if sample.has_prompt_and_answer
        ]
        # The rows may share their first turns, or be one chat's turns themselves.
        known = {sample.row.content_id() for sample in samples}
        earlier = []
        for sample in samples:
            for row in sample.row.split_at_answers()[:-1]:
                if row.content_id() in known:
                    continue
                turn = sample.with_row(row, self.template)
                if turn:
                    known.add(row.content_id())
                    earlier.append(turn)
        leaked = find_leaked_indices(hash_rows(turn.row for turn in earlier), self.trained)
        unseen = [turn for index, turn in enumerate(earlier) if index not in leaked]
        return sorted(samples + unseen, key=lambda turn: (turn.id, turn.line, len(turn.row.turns)))

    @functools.cached_property
    def _class_labels(self) -> list[str]:
        rows = self.training or [sample.row for sample in self._with_prompts]
        return find_labels(row.answer for row in rows)

    @functools.cached_property
    def _few_shot_prompt(self) -> FewShotPrompt | None:
        if not self._with_prompts:
            return None
        prompt = FewShotPrompt(
            template=self.template,
            samples=self._with_prompts,
            training=self.training,
            labels=self._class_labels,
            shots=self.training_config.shots,
            instruction=self.training_config.instruction,
        )
        return prompt if prompt.shots or self.training_config.instruction else None

    def with_few_shot(self, sample: TokenizedSample) -> TokenizedSample | None:
        """Return a sample under the few-shot prompt, if there is one and the two fit."""
        return self._few_shot_prompt.apply(sample) if self._few_shot_prompt else None

    @functools.cached_property
    def few_shot(self) -> list[TokenizedSample]:
        """The samples under the few-shot prompt, shortest first."""
        return _shortest_first([self.with_few_shot(sample) for sample in self._with_prompts])

    @functools.cached_property
    def training_samples(self) -> list[TokenizedSample]:
        """Some of the training rows, as samples. Their ids and lines mean nothing."""
        if not self._with_prompts:
            return []
        sample = self._with_prompts[0]
        rows = self.training[:_TRAINING_SAMPLES]
        return _shortest_first([sample.with_row(row, self.template) for row in rows])

    @functools.cached_property
    def shuffled(self) -> list[Any]:
        """Each answer after another sample's prompt, where that baseline applies."""
        if not self.setup.needs_shuffled_prompts:
            return []
        samples = self._with_prompts
        pairs = zip(samples, find_shuffle_partners(samples), strict=False)
        return _shortest_first(
            [with_other_prompt(sample, samples[other], self.template) for sample, other in pairs]
        )

    @functools.cached_property
    def setup(self) -> BaselineSetup:
        """Which baselines these samples allow, and why any other is skipped."""
        left_out = {}
        if not self._with_prompts:
            left_out = dict.fromkeys(("prompted", "blind"), "the rows have no prompts")
        elif self.training_mode != "pairs" and not find_shuffle_partners(self._with_prompts):
            left_out["blind"] = "all the rows have the same prompt"
        if self._with_prompts and not any(map(self.with_few_shot, self._with_prompts)):
            left_out["prompted"] = self._explain_missing_few_shot()
        return BaselineSetup(
            shots=len(self._few_shot_prompt.shots) if self._few_shot_prompt else 0,
            has_instruction=bool(self.training_config.instruction),
            has_labels=bool(self._class_labels),
            left_out=left_out,
            goal=self.training_mode,
            starts_from_adapter=bool(self.training_config.resume_adapter_file),
        )

    def _explain_missing_few_shot(self) -> str:
        if self.training_config.shots == 0:
            return "--shots is 0"
        if not self.training:
            return "no training rows were found"
        return f"no example fits in --max-seq-length {self.max_length:,}"


def load_dataset(
    training_config: TrainingConfig, tokenizer: Any, selection: Selection, trained: list[RowHashes]
) -> Dataset:
    """Choose held-out samples by their content, without the rows that were `trained` on.

    Prompts in local data are masked unless the config says otherwise. Unreadable rows are skipped
    with a warning.

    Raises:
        NoHeldOutDataError: There are no rows, or all were trained on.
        UsageError: The rows cannot be read.
    """
    as_trained = training_config
    if selection.data:
        training_config = training_config.with_changes(data=selection.data, hf_dataset=None)
    elif training_config.training_mode is None:
        raise NoHeldOutDataError(
            f"the rows of a {training_config.train_mode} run have no single expected answer to "
            "score. Pass --data with a file or folder of chats or completions"
        )
    if training_config.mask_prompt is None and Path(training_config.data).exists():
        # The answers are learned however a model was trained, and the prompts may not be.
        training_config = training_config.with_changes(mask_prompt=True)
    source = selection.read(
        training_config, lambda split: read_split(training_config, split, tokenizer)
    )
    template = ChatTemplate(tokenizer)
    rows = HeldOutSplit(source, _get_max_length(training_config), template)
    rows.leaked = find_leaked_indices(hash_source(source), trained)
    chosen = rows.choose_samples(selection.examples, include_leaked=False)
    samples = [sample for sample in chosen if max(sample.num_masked, 1) < len(sample.tokens)]
    if rows.leaked and not chosen:
        raise make_all_leaked_error(source.name, len(rows.leaked))
    if not samples:
        cause = rows.unreadable[0] if rows.unreadable else f"{source.name} has no tokens to score"
        raise UsageError(str(cause))
    if rows.unreadable:
        warn(f"{rows.unreadable[0]}. Unreadable rows skipped: {len(rows.unreadable):,}")
    return Dataset(
        source=source,
        samples=samples,
        template=template,
        training_config=training_config,
        training=_sample_training_rows(tokenizer, training_config, as_trained),
        trained=trained,
        left_out=len(rows.leaked),
        checksum=hash_json(sorted(rows.ids.values())),
    )


def make_all_leaked_error(name: str, count: int) -> NoHeldOutDataError:
    """Return the error for a split whose every row was trained on."""
    return NoHeldOutDataError(
        f"all {format_count(count, 'row')} of {name} are also in the training data. Choose "
        "held-out rows with --split or --data"
    )


def _sample_training_rows(tokenizer: Any, *configs: TrainingConfig) -> list[Row]:
    """Sample the first training set that can be read. A single file is the held-out one."""
    for training_config in configs:
        if training_config.hf_dataset or not Path(training_config.data).is_file():
            with contextlib.suppress(UsageError):  # It may be missing, or in another format.
                training = read_split(training_config, "train", tokenizer)
                if training:
                    return sample_training_rows(training)
    return []


def _get_max_length(training_config: TrainingConfig) -> int:
    return training_config.max_seq_length or _DEFAULT_MAX_LENGTH


def _shortest_first(samples: Sequence[TokenizedSample | None]) -> list[TokenizedSample]:
    present = [sample for sample in samples if sample]
    return sorted(present, key=lambda sample: len(sample.all_tokens))
