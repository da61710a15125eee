"""`mlx_report eval`."""

import sys
from argparse import Namespace

from ..core.formatting import printable
from ..core.messages import UsageError, tell
from ..delivery.sync import pass_on
from ..evaluate import drift
from ..evaluate.adapters import find_adapters, held_still
from ..evaluate.evaluate import EvalOptions, Result, evaluate
from ..evaluate.exam import Choice
from ..evaluate.keeping import keep
from ..evaluate.measure import Asking
from ..evaluate.scorers import EXACT_MATCH, Scorer
from ..store.run import Run
from ..trackers.registry import resolve
from ..views import as_json
from ..views import evaluation as view
from ..views.page import refresh_page


def main(args: Namespace) -> int:
    options, results, runs = _options(args), [], set()
    try:
        with held_still(lambda: find_adapters(args.paths, numbered=args.numbered)) as adapters:
            for result in evaluate(adapters, options):
                results.append(result)
                if run := keep(result):
                    runs.add(run.path.resolve())
    except KeyboardInterrupt:
        tell("interrupted. The same command goes on from here")
        raise
    rows, exam = list(map(_row, results)), results[0].exam
    if args.json:
        about = {"data": exam.source.name, "examples": len(exam.examples)}
        print(as_json.dumps(about | {"results": [view.as_json(row) for row in rows]}))
    else:
        count = f"{len(exam.examples):,} of the {len(exam.source.rows):,} rows"
        chose = any(
            r.adapter and r.adapter.run and exam.is_validation_of(r.adapter.run) for r in results
        )
        caveat = ", which also chose the best weights" if chose else ""
        view.show_evaluation(rows, f"{count} of {exam.source.name}{caveat}", _ship_flags(args))
    for run in map(Run, sorted(runs)):
        refresh_page(run.path)
        for line in pass_on(run, args.report_to):
            print(printable(f"{run.name}: {line}"), file=sys.stderr)
    return 0


def _ship_flags(args: Namespace) -> list[str]:
    given = {"--model": args.model, "--data": args.data, "--split": args.split}
    flags = [word for flag, value in given.items() if value for word in (flag, value)]
    return [*flags, "--trust-remote-code"] if args.trust_remote_code else flags


def _row(result: Result) -> view.Row:
    adapter = result.adapter
    is_adapter = adapter is not None and not adapter.is_whole_model
    return view.Row(
        result.name, result.path, result.evaluation, adapter is None, result.base, is_adapter
    )


def _options(args: Namespace) -> EvalOptions:
    """Whatever can be refused is, before a model loads."""
    if args.max_tokens < 1:
        raise UsageError(f"--max-tokens must be above 0, not {args.max_tokens}")
    resolve(args.report_to)
    scorer = Scorer.named(args.scorer or EXACT_MATCH)
    own_prompts = args.drift if isinstance(args.drift, str) else None
    return EvalOptions(
        model=args.model,
        rows=Choice(data=args.data, split=args.split, examples=args.examples),
        mask_prompt=args.mask_prompt,
        answer_after=args.answer_after,
        asking=Asking(scorer, args.max_tokens) if args.scorer or args.generate else None,
        drift_prompts=drift.read_prompts(own_prompts) if args.drift else [],
        drift_source=f"prompts from {own_prompts}" if own_prompts else "everyday prompts",
        trust_remote_code=args.trust_remote_code,
    )
