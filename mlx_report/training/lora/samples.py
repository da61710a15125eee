"""What the model says at each validation, to prompts and to held-out rows."""

from mlx_report.data.chat_template import ChatTemplate
from mlx_report.data.held_out import HeldOutSplit
from mlx_report.evaluation.batching import Batching
from mlx_report.evaluation.models import TrainingModel
from mlx_report.integrations.mlx_lm.settings import LoraTrainingConfig
from mlx_report.integrations.mlx_lm.training import TrainCall
from mlx_report.runs.media import Text
from mlx_report.utils.messages import describe_error, warn
from mlx_report.utils.ranks import get_rank
from mlx_report.utils.system.secrets import Masker


class Samples:
    """`samples/1` and on are the prompts' answers, and then the rows'. Only rank 0 has any."""

    def __init__(self, training: TrainCall, settings: LoraTrainingConfig) -> None:
        self._training, self._limit = training, settings.sample_max_tokens
        self._masker, self._template = Masker(), ChatTemplate(training.tokenizer)
        is_first = get_rank() == 0
        self._prompts = (settings.sample_prompt or []) if is_first else []
        self._rows = []
        if settings.sample_rows and is_first and len(training.val_set):
            held_out = HeldOutSplit(
                training.sources["valid"], training.args.max_seq_length, self._template
            )
            chosen = sorted(held_out.choose_samples(settings.sample_rows), key=lambda each: each.id)
            self._rows = [each for each in chosen if each.has_prompt_and_answer]
            if not self._rows:
                warn("--sample-rows needs rows with a prompt and an answer, not plain text")

    def _text(self, text: str) -> Text:
        """Rows of data can hold secrets, and a model can repeat them."""
        return Text(self._masker.mask_text(text))

    def of_the_rows(self) -> dict[str, Text]:
        """What was asked and what is expected, to be reported once."""
        return {
            f"samples/{number}/{part}": self._text(getattr(row, part))
            for number, row in enumerate(self._rows, len(self._prompts) + 1)
            for part in ("prompt", "expected")
        }

    def generate(self) -> dict[str, Text | float]:
        template, model = self._template, TrainingModel(self._training, batch_size=1)
        if not (self._prompts or self._rows):
            return {}
        try:
            prompts = [
                template.encode_prompt([{"role": "user", "content": p}]) for p in self._prompts
            ]
            prompts += [row.prompt_tokens for row in self._rows]
            batching = Batching(1, self._training.args.max_seq_length, longest=1)
            answers = model.complete(
                prompts, template.stop_tokens, self._limit, batching, "samples"
            )
        except Exception as error:
            warn(
                f"cannot generate samples ({describe_error(error)}); training goes on without them"
            )
            self._prompts, self._rows = [], []
            return {}
        report: dict[str, Text | float] = {
            f"samples/{number}": self._text(template.tokenizer.decode(tokens))
            for number, tokens in enumerate(answers, 1)
        }
        unfinished = sum(len(tokens) >= self._limit for tokens in answers)
        report["unfinished_samples"] = unfinished / len(answers)
        return report
