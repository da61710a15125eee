"""Rows with pictures, under mlx-vlm."""

import hashlib
import json
import math
import time
from typing import Any

from ...core.messages import UsageError, tell
from ...core.recipe import Recipe
from ...store.results import Controls, ExampleLoss, Losses, to_store
from ...trainers.protocol import Pictures
from ...writing.live_run import LiveRun
from ..judging import telling
from .examiner import Examiner, rows_to_take

_SECONDS_FOR_LEAKS = 30


class OfPictures(Examiner):
    """The first weights and the best, on each row as it is and with another row's picture."""

    def __init__(self, pictures: Pictures, recipe: Recipe, run: LiveRun) -> None:
        self._pictures, self._run, count = pictures, run, rows_to_take(recipe)
        held_out = pictures.held_out
        most = len(held_out) if count < 0 else min(count, len(held_out))
        rows = {_id_of(row := held_out[at]): (at + 1, row) for at in range(most)}
        self._rows = {
            each: rows[each] for each in sorted(rows) if pictures.picture_of(rows[each][1])
        }
        if len({_id_of(pictures.picture_of(row)) for _, row in self._rows.values()}) < 2:
            raise UsageError("that needs held-out rows with different pictures")
        deadline, self._leaked = time.monotonic() + _SECONDS_FOR_LEAKS, set[str]()
        for at in range(len(pictures.training)):
            self._leaked |= self._rows.keys() & {_id_of(pictures.training[at])}
            if time.monotonic() > deadline:
                tell(f"only the first {at + 1:,} training rows were looked at for leaks")
                break

    def begin(self) -> None:
        with telling("measure the held-out rows"):
            left_out = {"prompted": "pictures are not put into a prompt as examples"}
            controls = Controls(left_out=left_out, goal="pictures")
            self._store(0, base_blind=self._losses(swapped=True), controls=controls)

    def wants_the_best(self) -> bool:
        return True

    def end(self, step: int) -> None:
        validations = len(self._run.history().loss("validation").steps)
        with telling("measure the held-out rows"):
            if step:
                self._store(step, blind=self._losses(swapped=True), picked_from=max(validations, 1))

    def _store(self, step: int, **beside: Any) -> None:
        losses = Losses(
            "the validation set", self._losses(swapped=False), is_plain_text=True, **beside
        )
        self._run.journal.append(*to_store(self._run.info.path, step, "validation", losses))

    def _losses(self, *, swapped: bool) -> list[ExampleLoss]:
        pictures, found = [self._pictures.picture_of(row) for _, row in self._rows.values()], []
        for at, (name, (line, row)) in enumerate(self._rows.items()):
            later = (pictures[(at + n) % len(pictures)] for n in range(1, len(pictures)))
            other = next(each for each in later if _id_of(each) != _id_of(pictures[at]))
            nll, tokens = self._pictures.loss({**row, **other} if swapped else row)
            if math.isfinite(nll):
                found.append(
                    ExampleLoss(name, tokens, line, nll, tokens, 0, 0, name in self._leaked)
                )
        return found


def _id_of(row: Any) -> str:
    def pixels(picture: Any) -> str:
        return hashlib.blake2b(
            picture if isinstance(picture, bytes) else picture.tobytes()
        ).hexdigest()

    text = json.dumps(row, sort_keys=True, default=pixels)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
