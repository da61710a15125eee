"""`ship`: what was written, and whether it can be trusted."""

import shlex
from typing import Any

from ..core.formatting import number, pretty_bytes
from ..core.metrics import NLL
from ..judge.shipment import MOSTLY_ROUNDING, Shipment
from . import verdicts
from .terminal import console, print_statement, print_unbroken, table
from .wording import Statement


def statement(shipment: Shipment) -> Statement:
    """It goes into the model card too, so it names nothing of this machine."""
    verdict, kept = shipment.verdict, shipment.gain_kept(shipment.files)
    if verdict is None:
        return Statement("Unverified:", "it loads, but there were no held-out rows to score it on.")
    subject = "The adapter's loss without padding"
    details = verdicts.on_loss("", verdict, "the base model", "held-out example", subject).details
    if (kept or 0) > MOSTLY_ROUNDING:
        details += (
            "More than all of it means that rounding moved the loss, by luck for the better.",
        )
    if not shipment.knows_its_rows:
        details += ("No record shows that these rows were held out when it was trained.",)
    if not shipment.is_as_trained:
        details += ("The base model is not quite the one that the adapter was trained on.",)
    if shipment.outcome == "no_gain":
        how = "worse than" if verdict.outcome == "worse" else "not measurably better than"
        return Statement("No gain:", f"the adapter is {how} the base model.", "bad", details)
    words = f"reloaded, it keeps {_share(kept)} of the adapter's gain over the base model"
    if shipment.outcome == "falls_short":
        return Statement("Falls short:", f"{words}, not {shipment.keep:.0%}.", "bad", details)
    return Statement("Verified:", f"{words}.", "good", details)


def show_shipment(shipment: Shipment, folder: str) -> None:
    out, files = console(), shipment.files
    if shipment.tried[1:]:
        rows = (
            [
                each.name,
                pretty_bytes(each.size),
                number(each.reloaded.figures().get(NLL)),
                _share(shipment.gain_kept(each)),
            ]
            for each in shipment.tried
        )
        out.print(table(["tried", "size", "loss", "gain kept"], rows, range(1, 4)), "")
    if shipment.is_written:
        print_unbroken(out, "Wrote:", f"{folder}, {files.name}, {pretty_bytes(files.size)}")
    else:
        print_unbroken(out, "Not written:", f"{folder} keeps its earlier shipment, which is better")
    print_statement(out, statement(shipment))
    scored = shipment.adapter
    if scored.task and scored.by_task:
        label = "The adapter at its task, by `eval`:"
        print_statement(out, verdicts.on_task(label, scored.by_task, scored.task))
    if shipment.outcome == "falls_short":
        print_unbroken(out, "Next:", "leave out --bits, or ship the adapter alone, without --fuse")
        return
    if not shipment.is_written:
        return
    if shipment.hub_base is None:
        fill_in = (
            f"base_model and BASE_MODEL in {folder}/README.md, since the base is a local folder"
        )
        print_unbroken(out, "Fill in:", fill_in)
    flags = ["--model", shipment.recipe.model, "--adapter-path"]
    flags = ["--model"] if shipment.is_fused else flags
    print_unbroken(
        out, "Try:", shlex.join(["mlx_lm.generate", *flags, folder, "--prompt", "Hello"])
    )
    if shipment.outcome in ("verified", "unverified"):
        print_unbroken(out, "Upload:", shlex.join(["hf", "upload", "OWNER/NAME", folder]))


def as_json(shipment: Shipment, folder: str) -> dict[str, Any]:
    tried = [
        {
            "bits": each.bits,
            "bytes": each.size,
            "nll": each.reloaded.figures().get(NLL),
            "gain_kept": shipment.gain_kept(each),
        }
        for each in shipment.tried
    ]
    verdict = shipment.verdict
    return {
        "path": folder if shipment.is_written else None,
        "outcome": shipment.outcome,
        **tried[-1],
        "base_nll": verdict and verdict.start,
        "adapter_nll": verdict and verdict.best,
        "interval": verdict and list(verdict.interval),
        "examples": verdict.examples if verdict else 0,
        "leaked": verdict and verdict.leaked,
        "tried": tried,
    }


def _share(kept: float | None) -> str:
    return "-" if kept is None else "none" if kept <= 0 else f"{kept:.1%}"
