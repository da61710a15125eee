"""`mlx_report eval`."""

import contextlib
import os
import sys
from argparse import Namespace
from dataclasses import replace

from ..core.formatting import printable
from ..core.messages import UsageError, tell
from ..core.settings import flag_of
from ..delivery.sync import pass_on
from ..evaluation import drift
from ..evaluation.adapters import find_adapters, held_still
from ..evaluation.endpoint import KEY_VARIABLE, Endpoint, Refused
from ..evaluation.evaluate import EvalOptions, evaluate
from ..evaluation.held_out import Choice
from ..evaluation.keeping import keep
from ..evaluation.served import examine
from ..store.run import Run
from ..system.awake import staying_awake
from ..trackers.registry import resolve
from ..views import as_json
from ..views import evaluation as view
from ..views import served as served_view
from ..views.page import refresh_page

_SETTINGS = ("model", "mask_prompt", "answer_after", "shots", "instruction", "chat_template_config")


@staying_awake()
def main(args: Namespace) -> int:
    """Exits with 1 if the fine-tune has not arrived at an `--endpoint`."""
    options, endpoint, results, runs, served = _options(args), _endpoint(args), [], set(), None
    try:
        with held_still(lambda: find_adapters(args.paths, numbered=args.numbered)) as adapters:
            if endpoint and adapters[1:]:
                raise UsageError(
                    f"--endpoint is compared with one adapter, and not {len(adapters)}"
                )
            for result in evaluate(adapters, options):
                results.append(result)
                if run := keep(result):
                    runs.add(run.path.resolve())
        if endpoint:
            served = examine(endpoint, args.served_model, results[-1].exam, results[-1].evaluation)
    except KeyboardInterrupt:
        tell("interrupted. The same command goes on from here")
        raise
    if args.json:
        print(
            as_json.dumps(
                view.as_json(results) | {"served": served and served_view.as_json(served)}
            )
        )
    elif served:
        served_view.show_served(served, results[-1])
    else:
        view.show_evaluation(results, examining_flags(args))
    for run in map(Run, sorted(runs)):
        refresh_page(run.path)
        for line in pass_on(run, args.report_to):
            print(printable(f"{run.name}: {line}"), file=sys.stderr)
    return int(served is not None and served.has_arrived is False)


def _endpoint(args: Namespace) -> Endpoint | None:
    """One that cannot be reached is refused now, and not after the adapter's turn."""
    if args.endpoint is None:
        if args.served_model:
            raise UsageError("--served-model needs --endpoint URL")
        return None
    if args.generate is False:
        raise UsageError("--endpoint compares answers, and --no-generate asks for none")
    endpoint = Endpoint(args.endpoint, os.environ.get(KEY_VARIABLE, "").strip())
    with contextlib.suppress(Refused):  # Not every server lists its models.
        endpoint.ask(f"{endpoint.root}/models")
    return endpoint


def examining_flags(args: Namespace) -> list[str]:
    """Those that make another command score in the same way."""
    names = ("data", "split", "scorer", "max_tokens", *_SETTINGS)
    given = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    given.pop("mask_prompt", None)
    flags = [word for name, value in given.items() for word in (flag_of(name), str(value))]
    flags += ["--no-generate"] if args.generate is False else []
    return [*flags, "--trust-remote-code"] if args.trust_remote_code else flags


def _options(args: Namespace) -> EvalOptions:
    """Whatever can be refused is, before a model loads."""
    resolve(args.report_to)
    own_prompts = args.drift if isinstance(args.drift, str) else None
    return replace(
        examining(args),
        drift_prompts=drift.read_prompts(own_prompts) if args.drift else [],
        drift_source=f"prompts from {own_prompts}" if own_prompts else "everyday prompts",
    )


def examining(args: Namespace) -> EvalOptions:
    """From the flags that `ship` has too."""
    if args.scorer and args.generate is False:
        raise UsageError("--scorer scores answers, and --no-generate asks for none")
    return EvalOptions(
        settings={name: value for name, value in vars(args).items() if name in _SETTINGS},
        rows=Choice(data=args.data, split=args.split, examples=args.examples),
        generates=args.generate,
        scorer=args.scorer,
        max_tokens=args.max_tokens,
        trust_remote_code=args.trust_remote_code,
    )
