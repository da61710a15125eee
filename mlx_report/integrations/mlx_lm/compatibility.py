"""The internals of mlx-lm that we rely on, and a check that the installed version still has them.

A command calls `require` before it does any work. Catching errors later would not do: a changed
function could fail after hours, or inside a handler that blames a row of the user's data.

Each requirement is a `module:name` below `mlx_lm`. A function also has the call that we make, where
`name=` is a keyword argument, and `...` stands for arguments that we pass on from mlx-lm itself.
"""

import inspect
import pkgutil
from collections.abc import Callable
from importlib import metadata
from typing import Any

from mlx_report.utils.messages import UsageError
from mlx_report.utils.signatures import get_signature

SUPPORTED_VERSION = "0.32.2"

CALLBACK_TABLE = ("tuner.callbacks:SUPPORT_CALLBACK",)
TRAIN_FUNCTION = (
    "tuner.trainer:train(model=, optimizer=, train_dataset=, args=, training_callback=, ...)",
)
_SCHEDULES = ("tuner.utils:build_schedule(schedule_config)",)
_DATASETS = (
    "tuner.datasets:create_dataset(data, tokenizer, config)",
    "tuner.datasets:CacheDataset",
    "tuner.datasets:ConcatenatedDataset",
)
_ROWS = (
    *_DATASETS,
    "tuner.datasets:ChatDataset.process(self, d)",
    "tuner.datasets:CompletionsDataset.process(self, d)",
    "tuner.datasets:TextDataset.process(self, d)",
    "tokenizer_utils:TokenizerWrapper.apply_chat_template",
    "tokenizer_utils:TokenizerWrapper.think_end",
    "tokenizer_utils:TokenizerWrapper.think_start",
)
_DATA_LOADING = (
    "tuner.datasets:load_dataset(args, tokenizer)",
    "utils:_download(path_or_hf_repo, allow_patterns=)",
    "utils:load_config(model_path)",
    "utils:load_tokenizer(model_path, tokenizer_config_extra)",
)
_MODEL_LOADING = (
    "tuner.utils:DoRALinear.from_base(linear, r=, scale=)",
    "tuner.utils:LoRALinear.from_base(linear, r=, scale=)",
    "tuner.utils:linear_to_lora_layers(model, num_layers, config, use_dora=)",
    "tuner.utils:load_adapters(model, adapter_path)",
    "utils:load(path_or_hf_repo, tokenizer_config=, lazy=, return_config=, trust_remote_code=)",
    "utils:maybe_set_recommended_wired_limit()",
)

# `mlx_report.lora` needs these even to leave the training loop to mlx-lm.
LAUNCHER = (
    *CALLBACK_TABLE,
    *_DATASETS,
    "lora:CONFIG_DEFAULTS",
    "lora:build_parser()",
    "lora:run(args, training_callback)",
    "lora:yaml_loader",
    "tuner.trainer:evaluate",
)
# Computing losses and generating answers, with a model that has already been loaded.
INFERENCE = (
    *_ROWS,
    "generate:generate_step(prompt, model, max_tokens=)",
    "models.cache:ArraysCache",
    "models.cache:BatchKVCache.extend(self, other)",
    "models.cache:BatchKVCache.filter(self, batch_indices)",
    "models.cache:BatchKVCache.finalize(self)",
    "models.cache:BatchKVCache.prepare(self, lengths=, right_padding=)",
    "models.cache:CacheList",
    "models.cache:KVCache.merge(caches)",
    "models.cache:KVCache.nbytes",
    "models.cache:KVCache.state",
    "models.cache:RotatingKVCache.merge(caches)",
    "models.cache:make_prompt_cache(model)",
    "tokenizer_utils:TokenizerWrapper.has_tool_calling",
    "tokenizer_utils:TokenizerWrapper.tool_call_end",
    "tokenizer_utils:TokenizerWrapper.tool_call_start",
    "tokenizer_utils:TokenizerWrapper.tool_parser",
)
TRAINING_LOOP = (
    *LAUNCHER,
    *INFERENCE,
    *TRAIN_FUNCTION,
    *_SCHEDULES,
    "tuner.trainer:TrainUI",
    "tuner.trainer:TrainingArgs(iters=, steps_per_report=, steps_per_save=, ...)",
    "tuner.trainer:TrainingArgs.grad_accumulation_steps",
    "tuner.trainer:evaluate(model=, dataset=, batch_size=, num_batches=, max_seq_length=, ...)",
    "tuner.trainer:evaluate(loss=, iterate_batches=, ...)",
    "tuner.trainer:iterate_batches(dataset, batch_size, max_seq_length, loop=, comm_group=)",
    "tuner.trainer:rprint",
    "tuner.trainer:train(val_dataset=, iterate_batches=, ...)",
)
DATA_CHECK = (*LAUNCHER, *_SCHEDULES, *_ROWS, *_DATA_LOADING)
EVALUATION = (*_DATA_LOADING, *_MODEL_LOADING, *INFERENCE)
MEMORY_CHECK = (*TRAINING_LOOP, *_MODEL_LOADING)
EXPORT = (
    *EVALUATION,
    "tuner.utils:DoRALinear.fuse(self, dequantize=)",
    "tuner.utils:LoRALinear.fuse(self, dequantize=)",
    "utils:dequantize_model(model)",
    "utils:make_shards(weights)",
    "utils:quantize_model(model, config, group_size, bits)",
    "utils:save_config(config, config_path)",
    "utils:save_model(save_path, model, donate_model=)",
)


class TrainerMismatchError(UsageError):
    """The installed mlx-lm does not work as we assume.

    Args:
        difference: How it differs, such as "its train() does not report each step".

    Attributes:
        problem: The two versions, and the difference.
        remedy: A sentence with the pip command that installs the supported version.
    """

    def __init__(self, difference: str) -> None:
        super().__init__(difference)
        try:
            installed = metadata.version("mlx-lm")
        except metadata.PackageNotFoundError:  # It is a checkout on the Python path.
            installed = "of unknown version"
        # A fork or a development build can have the number of the release, and pip would keep it.
        flags = "--force-reinstall --no-deps " if installed == SUPPORTED_VERSION else ""
        self.problem = (
            f"the installed mlx-lm {installed} differs from the supported release "
            f"{SUPPORTED_VERSION} ({difference})"
        )
        self.remedy = f"To fix this, run: pip install {flags}mlx-lm=={SUPPORTED_VERSION}"

    def __str__(self) -> str:
        return f"{self.problem}. {self.remedy}"


def require(requirements: tuple[str, ...]) -> None:
    """Check that mlx-lm has each of the names, and that its functions accept our calls.

    Raises:
        TrainerMismatchError: A requirement is not met.
    """
    for requirement in requirements:
        path, parenthesis, arguments = requirement.removesuffix(")").partition("(")
        name = f"mlx_lm.{path.replace(':', '.')}"
        try:
            value = pkgutil.resolve_name(f"mlx_lm.{path}")
        except AttributeError as error:
            raise TrainerMismatchError(f"it has no {name}") from error
        except ImportError as error:
            raise_if_mlx_lm_changed(error)
            raise
        if not parenthesis:
            continue
        try:
            _bind_arguments(value, arguments.replace(",", " ").split())
        except TypeError as error:
            raise TrainerMismatchError(f"{name} has another signature: {error}") from error


def raise_if_mlx_lm_changed(error: ImportError) -> None:
    """Raise TrainerMismatchError if an import failed on a module or a name inside mlx-lm."""
    if (error.name or "").startswith("mlx_lm."):
        raise TrainerMismatchError(str(error)) from error


def _bind_arguments(function: Callable[..., Any], arguments: list[str]) -> None:
    """Raise TypeError if a function would reject these arguments, or take one for another."""
    signature = get_signature(function)
    positional = [name for name in arguments if name.isidentifier()]
    keywords = dict.fromkeys(name.removesuffix("=") for name in arguments if name.endswith("="))
    bind = signature.bind_partial if "..." in arguments else signature.bind
    bound = bind(*positional, **keywords)
    for name in positional:
        parameter = signature.parameters.get(name)
        if parameter is None or parameter.kind is inspect.Parameter.VAR_POSITIONAL:
            continue  # The name of a positional parameter does not matter, only its place.
        if bound.arguments.get(name) != name:
            raise TypeError(f"its parameter {name!r} has moved")
