"""The weights as one GGUF file, made and run by the user's llama.cpp."""

import functools
import itertools
from dataclasses import dataclass
from pathlib import Path

from ..core.messages import tell
from ..data.examples import Example
from ..evaluation.served import examine
from ..judge.verdict import Evaluation
from ..store.files import remove, size_on_disk
from ..store.results import Losses
from ..trainers.mlx_lm import fusing
from ..trainers.mlx_lm.scoring import Tallies, Tally
from .forms import Fused, Origin
from .llama_cpp import LlamaCpp, answer_tally

LADDER = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16")
_ANSWER_TOKENS, _LEAST_ROWS = 5000, 8  # for the loss, which takes a request for each token
_USUAL_CONTEXT = 512


def file_name(kind: str) -> str:
    return f"model-{kind}.gguf"


@dataclass(frozen=True)
class Conversion:
    """The unquantized file that each type is made from, in a folder that is not shipped."""

    origin: Origin
    llama_cpp: LlamaCpp
    scratch: Path
    title: str
    base_bits: int

    @functools.cached_property
    def whole(self) -> Path:
        folder, file = self.scratch / "fused", self.scratch / "whole.gguf"
        folder.mkdir()
        Fused(self.origin, fusing.UNQUANTIZED, self.base_bits, dequantizes=True).write(folder)
        fusing.spell_out_the_tokenizer(self.origin.base, folder, trusted=self.origin.trusted)
        self.origin.check_room(size_on_disk(folder))
        self.llama_cpp.convert(folder, file, self.title)
        remove(folder)
        return file


@dataclass(frozen=True)
class Gguf:
    """One type of file. `adapter` is what was measured of the adapter."""

    conversion: Conversion
    gguf: str
    adapter: Evaluation
    bits = None

    @property
    def name(self) -> str:
        return f"a GGUF of type {self.gguf}"

    def write(self, folder: Path) -> None:
        conversion = self.conversion
        conversion.llama_cpp.quantize(conversion.whole, folder / file_name(self.gguf), self.gguf)

    def measure(self, folder: Path) -> Evaluation:
        """The questions go as chats, so that the file's tokenizer and template are on trial too."""
        exam, file = self.conversion.origin.exam, folder / file_name(self.gguf)
        longest = max(len(each.whole) for each in exam.examples) + exam.max_tokens if exam else 0
        with self.conversion.llama_cpp.serving(file, longest + _USUAL_CONTEXT) as server:
            if exam is None:
                return Evaluation(None, None)
            served = examine(server, None, exam, self.adapter) if self.adapter.task else None
            losses = [
                each.scored(Tallies(Tally(0, 0, 0), answer_tally(server, each.encoded)))
                for each in _for_the_loss(exam.examples)
            ]
        if served and (sizes := served.other_template):
            tell(
                f"llama.cpp's template or tokenizer differs: it makes {sizes.served:,} tokens of "
                f"a prompt that has {sizes.trained:,} as in training"
            )
        return Evaluation(
            None, Losses(exam.source.name, losses), served.evaluation.task if served else None
        )


def _for_the_loss(examples: list[Example]) -> list[Example]:
    by_content = sorted(examples, key=lambda each: each.id)
    totals = itertools.accumulate(len(each.answer_tokens) for each in by_content)
    return by_content[: max(sum(total <= _ANSWER_TOKENS for total in totals), _LEAST_ROWS)]
