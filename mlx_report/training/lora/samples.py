"""Generate text at each validation, for `--sample-prompt` and `--sample-rows`."""

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import HeldOutSplit, TokenizedSample
from mlx_report.evaluation.models import TrainingModel
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.media import Text
from mlx_report.utils.messages import describe_error, warn
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.system.secrets import Masker


class SampleGenerator:
    """Generates the model's outputs for the user's prompts and for some validation rows.

    The outputs are logged as `samples/1`, `samples/2` and so on, with the prompts before the rows.
    Only rank 0 generates.
    """

    def __init__(self, call: TrainCall, config: LoraTrainingConfig) -> None:
        self._call = call
        self._max_tokens = config.sample_max_tokens
        self._masker = Masker()
        self._template = ChatTemplate(call.tokenizer)
        self._prompts: list[str] = []
        self._rows: list[TokenizedSample] = []
        if get_rank() == 0:
            self._prompts = config.sample_prompt or []
            if config.sample_rows and len(call.val_set):
                self._rows = self._choose_rows(config.sample_rows)

    def _choose_rows(self, count: int) -> list[TokenizedSample]:
        """Choose `count` validation rows, and keep those that have a prompt and an answer."""
        call = self._call
        split = HeldOutSplit(call.sources["valid"], call.args.max_seq_length, self._template)
        chosen = sorted(split.choose_samples(count), key=lambda row: row.id)
        rows = [row for row in chosen if row.has_prompt_and_answer]
        if not rows:
            warn("--sample-rows needs rows with a prompt and an answer, not plain text")
        return rows

    def _mask(self, text: str) -> Text:
        """Wrap text for logging, masking any secrets that the data or the model's output has."""
        return Text(self._masker.mask_text(text))

    def get_prompts_and_references(self) -> dict[str, Text]:
        """Return each chosen row's prompt and expected answer, to be logged once."""
        report = {}
        for number, row in enumerate(self._rows, len(self._prompts) + 1):
            report[f"samples/{number}/prompt"] = self._mask(row.prompt)
            report[f"samples/{number}/expected"] = self._mask(row.expected)
        return report

    def generate(self) -> dict[str, Text | float]:
        """Return the model's outputs, and the fraction of them that reached the token limit.

        If generating fails, warn and generate nothing from then on.
        """
        if not (self._prompts or self._rows):
            return {}
        model = TrainingModel(self._call)
        try:
            prompts = [
                self._template.encode_prompt([{"role": "user", "content": prompt}])
                for prompt in self._prompts
            ]
            prompts += [row.prompt_tokens for row in self._rows]
            outputs = model.complete(
                prompts, self._template.stop_tokens, self._max_tokens, "samples"
            )
        except Exception as error:
            warn(
                f"cannot generate samples ({describe_error(error)}); training continues without "
                "them"
            )
            self._prompts = []
            self._rows = []
            return {}
        report: dict[str, Text | float] = {
            f"samples/{number}": self._mask(self._template.tokenizer.decode(tokens))
            for number, tokens in enumerate(outputs, 1)
        }
        unfinished = sum(len(tokens) >= self._max_tokens for tokens in outputs)
        report["unfinished_samples"] = unfinished / len(outputs)
        return report
