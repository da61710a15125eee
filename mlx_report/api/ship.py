"""`ship()`: export the best weights, and verify the exported files."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from mlx_report.analysis.exports import DEFAULT_KEEP, ExportOutcome, ExportResult
from mlx_report.analysis.retention import RetentionOutcome
from mlx_report.analysis.verdict import Verdict
from mlx_report.api.eval_flags import EvalKeywords
from mlx_report.api.eval_options import format_eval_flags, parse_eval_options
from mlx_report.api.results import CommandResult, PathLike, to_path_string
from mlx_report.evaluation.checkpoints import snapshot_weights
from mlx_report.export import exporter
from mlx_report.export.destination import OutputFolder
from mlx_report.export.selection import find_candidates, find_memorized_weights
from mlx_report.integrations.mlx_lm import compatibility
from mlx_report.runs.run import StoredRun
from mlx_report.utils.messages import UsageError
from mlx_report.utils.metrics import SCORE
from mlx_report.utils.system.mac import keep_awake
from mlx_report.views import export_result as view
from mlx_report.views import model_card

_BITS = (2, 3, 4, 5, 6, 8, 16)


@dataclass(frozen=True, repr=False)
class Shipped(CommandResult):
    """The result of `ship()`.

    Attributes:
        path: The exported folder, or None if an earlier, better export was kept in its place.
        verdict: How the adapter compares with its baselines.
        score: The task score of the exported files, after reloading them.
        adapter_score: The task score of the adapter that they were made from.
        regression: The outcome on the `regression` rows, if any were given.
    """

    outcome: ExportOutcome
    path: Path | None
    verdict: Verdict | None
    score: float | None
    adapter_score: float | None
    regression: RetentionOutcome | None
    _export: ExportResult
    _output: str
    _flags: list[str]

    def show(self) -> None:
        view.show_export(self._export, self._output, self._flags)

    def as_json(self) -> dict[str, Any]:
        return view.as_json(self._export, str(self.path))


@keep_awake()
def ship(
    path: PathLike | StoredRun,
    output: PathLike,
    *,
    fuse: bool = False,
    bits: int | None = None,
    dequantize: bool = False,
    peft: bool = False,
    gguf: bool | str = False,
    llama_cpp: PathLike | None = None,
    keep: float = DEFAULT_KEEP,
    **eval_options: Unpack[EvalKeywords],
) -> Shipped:
    """Export the best weights and verify the exported files, as `mlx_report ship` does.

    A failed verification raises no exception, so check the result's `outcome`.

    Args:
        path: A run, an adapter folder, or a sweep's folder.
        output: A new folder, or an earlier export to replace.
        fuse: Merge the adapter into the base model. `bits` and `dequantize` imply it.
        bits: The bits per weight of the adapted layers.
        dequantize: Write a whole model that Transformers loads, with no layer quantized.
        peft: Write the adapter in PEFT's format.
        gguf: Write a GGUF file: of this type or, with True, of the smallest type that passes.
        llama_cpp: A checkout or installation of llama.cpp.
        keep: The share of the adapter's gain that the exported files must keep.
        eval_options: The keywords that `evaluate` takes for scoring.

    Raises:
        UsageError: A setting, a model or the weights cannot be used, or the disk is too full.
    """
    compatibility.require(compatibility.EXPORT)
    if not 0 < keep <= 1:
        raise UsageError(
            f"--keep must be a fraction greater than 0 and at most 1, such as 0.95, not {keep}"
        )
    if bits not in (None, *_BITS):
        raise UsageError(f"--bits must be one of {', '.join(map(str, _BITS))}, not {bits}")
    if dequantize and bits is not None:
        raise UsageError(
            "--dequantize cannot be combined with --bits, because it leaves no layer quantized"
        )
    if gguf and (dequantize or bits is not None):
        raise UsageError(
            "--gguf cannot be combined with --bits or --dequantize. Pass a GGUF type instead, "
            "such as --gguf Q8_0"
        )
    if peft and (fuse or dequantize or gguf or bits is not None):
        raise UsageError(
            "--peft writes an adapter, so it cannot be combined with --fuse, --bits, --dequantize "
            "or --gguf"
        )
    if eval_options.get("split") == "train":
        raise UsageError(
            "ship verifies on held-out rows. For training rows, use eval --split train"
        )
    if llama_cpp and not gguf:
        raise UsageError("--llama-cpp needs --gguf")
    options = exporter.ExportOptions(
        fuse=fuse or dequantize or bits is not None,
        bits=bits,
        dequantize=dequantize,
        peft=peft,
        gguf=gguf.upper() if isinstance(gguf, str) else gguf,
        llama_cpp=os.fspath(llama_cpp) if llama_cpp else None,
        keep=keep,
        eval_options=parse_eval_options(eval_options),
    )
    destination = OutputFolder(os.fspath(output))
    with snapshot_weights(lambda: find_candidates(to_path_string(path))) as adapters:
        memorization = find_memorized_weights(to_path_string(path), adapters)
        result = exporter.export_best_adapter(
            adapters, destination, options, model_card.write_model_card, memorization
        )
    return Shipped(
        outcome=result.outcome,
        path=destination.path if result.is_written else None,
        verdict=result.verdict,
        score=result.final_attempt.reloaded.metric_means().get(SCORE),
        adapter_score=result.adapter.metric_means().get(SCORE),
        regression=result.regression_outcome,
        _export=result,
        _output=destination.name,
        _flags=format_eval_flags(eval_options),
    )
