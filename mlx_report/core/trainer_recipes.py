"""The settings that only one trainer has. Runs are read by them without that trainer installed."""

from dataclasses import dataclass
from typing import Any

from mlx_report.core.metrics import Goal
from mlx_report.core.recipe import Recipe
from mlx_report.core.settings import Role, setting


@dataclass(frozen=True, kw_only=True)
class LmLoraRecipe(Recipe):
    """mlx-lm-lora's."""

    gradient_accumulation_steps: int = setting(1, Role.FIXED)
    beta: float | None = setting(None, Role.VALIDATES, tokens="objectives")
    reference_model_path: str | None = setting(None, Role.VALIDATES | Role.PATH)
    reward_functions_file: str | None = setting(None, Role.PATH)
    reward_functions: str | None = setting(None, Role.VALIDATES)
    reward_weights: str | None = setting(None, Role.VALIDATES)
    max_completion_length: int = setting(512, Role.VALIDATES)
    load_in_4bits: bool = setting(False, Role.FIXED)
    load_in_6bits: bool = setting(False, Role.FIXED)
    load_in_8bits: bool = setting(False, Role.FIXED)
    load_in_mxfp4: bool = setting(False, Role.FIXED)

    @property
    def steps_per_update(self) -> int:
        return self.gradient_accumulation_steps

    @property
    def quantizes_its_base(self) -> bool:
        return self.load_in_4bits or self.load_in_6bits or self.load_in_8bits or self.load_in_mxfp4


@dataclass(frozen=True, kw_only=True)
class VlmRecipe(Recipe):
    """mlx-vlm's."""

    output_flag = "--output-path"
    saves_for_mlx_lm = False

    task: str | None = setting(None, Role.FIXED)
    dataset_config: Any = setting(None, Role.FIXED)
    lora_rank: int | None = setting(None, Role.FIXED)
    lora_alpha: float | None = setting(None, Role.FIXED)
    target_modules: Any = setting(None, Role.FIXED)
    train_vision: bool = setting(False, Role.FIXED)
    gradient_accumulation_steps: int = setting(1, Role.FIXED)
    beta: float | None = setting(None, Role.VALIDATES, tokens="objectives")
    reference_model: str | None = setting(None, Role.VALIDATES | Role.PATH)
    steps_per_save: int = setting(0, Role.WATCHES)

    @property
    def goal(self) -> Goal | None:
        return "pictures" if (self.task, self.algorithm) == ("vlm", "sft") else None

    @property
    def steps_between_saves(self) -> int:
        return self.steps_per_save

    @property
    def steps_per_update(self) -> int:
        return self.gradient_accumulation_steps


_BY_LAUNCHER: dict[str | None, type[Recipe]] = {"lm-lora": LmLoraRecipe, "vlm": VlmRecipe}


def recipe_of(launcher: str | None, values: dict[str, Any]) -> Recipe:
    return _BY_LAUNCHER.get(launcher, Recipe).of(values)
