"""What each reading command does with its arguments. Views are imported only when they are used."""

import io
import sys
from argparse import Namespace
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from ..analysis import selection
from ..analysis.objectives import judged
from ..core.formatting import encodable, printable
from ..core.messages import UsageError, notify
from ..store.files import atomic_file
from ..store.labels import change_labels, checked_tags
from ..store.run import Run
from ..store.search import locate, open_runs
from ..system.secrets import Masker

_RUNS_LISTED = 5


def _find(paths: Sequence[str]) -> list[Run]:
    """The runs under the paths, each once, oldest first."""
    found: dict[Path, Run] = {}
    for path in map(locate, paths):
        if not path.is_dir():
            raise UsageError(f"{path} is not a folder")
        runs, problems = open_runs(path)
        last = problems.pop() if problems and not runs else f"no runs in {path}"
        for problem in problems:
            notify(problem)
        if not runs:
            raise UsageError(last)
        found.update({run.path.resolve(): run for run in runs})
    return sorted(found.values(), key=lambda run: run.started)


def _newest(path: str) -> Run:
    """The run that was last started or resumed."""
    return max(reversed(_find([path])), key=lambda run: run.last_started)


def _only(path: str) -> Run:
    runs = _find([path])
    if len(runs) > 1:
        listed = ", ".join(f"{run.path} ({run.status})" for run in runs[-_RUNS_LISTED:])
        raise UsageError(f"{path} has {len(runs)} runs; name one, such as: {listed}")
    return runs[0]


def resume(args: Namespace) -> int:
    from . import launchers

    return launchers.resume(_only(args.path), args.flags)


def label(args: Namespace) -> int:
    from ..delivery.sync import pass_on
    from ..views.page import refresh_page

    run, masker = _only(args.path), Masker()
    name, note = (text and masker.text(encodable(text)) for text in (args.name, args.note))
    added, removed = checked_tags(map(masker.text, args.tag or ())), checked_tags(args.untag)
    has_changed = change_labels(run.path, name, note, added, removed)
    if has_changed:
        refresh_page(run.path)
    run = Run(run.path)
    shown = {"Name": run.name, "Tags": ", ".join(run.tags), "Note": run.note}
    for heading, words in shown.items():
        print(printable(f"{heading}: {words or '-'}"))
    if has_changed and run.status != "running":
        for line in pass_on(run):
            print(line)
    return 0


def clean(args: Namespace) -> int:
    from ..jobs import cleanup
    from ..views import as_json
    from ..views import cleanup as view

    doomed = [_only(name) for name in args.run or ()]
    others = _find(args.paths or ["."]) if args.paths or not doomed else []
    items = cleanup.what_can_go(others, doomed, numbered=args.numbered)
    if args.yes:
        items = cleanup.delete(items)
    if args.json:
        print(as_json.dumps(view.as_json(items, deleted=args.yes)))
    else:
        view.show_cleanup(items, deleted=args.yes)
    return 0


def runs(args: Namespace) -> int:
    from ..views import as_json, listing
    from ..views.columns import columns

    by_metric = args.sort not in listing.ORDERS
    if by_metric and args.monitor not in (None, args.sort):
        raise UsageError(f"--sort {args.sort} and --monitor {args.monitor} name different metrics")
    found = judged(_find(args.paths), args.sort if by_metric else args.monitor, args.mode)
    asked = [each.partition("=") for each in args.setting or ()]
    wanted = [(selection.setting_named(name, found), value) for name, _, value in asked]
    settings, tags = list(dict(wanted)), set(checked_tags(args.tag))
    chosen = [
        run
        for run in found
        if (not args.status or run.status in args.status)
        and tags <= set(run.tags)
        and all(selection.matches(selection.setting_of(run, key), value) for key, value in wanted)
        and (not args.project or run.project == args.project)
        and (not args.name or args.name in run.name or fnmatch(run.name, args.name))
    ]
    key = next((run.objective.key for run in chosen if run.objective), "")
    if len(scales := columns(chosen, [key])) > 1:
        notify(f"these values do not compare: {' '.join(each.legend for each in scales)}")
    chosen = listing.ordered(chosen, "best" if by_metric else args.sort, reverse=args.reverse)
    if args.json:
        print(as_json.dumps([as_json.listed(run, settings) for run in chosen]))
    elif chosen:
        listing.show_runs(chosen, settings)
    else:
        print("No run matches.")
    return 0


def show(args: Namespace) -> int:
    (run,) = judged([_newest(args.path)], args.monitor, args.mode)
    if args.json:
        from ..views import as_json

        print(as_json.dumps(as_json.full(run)))
    else:
        from ..views.show import show_run

        show_run(run, args.metric or ())
    return 0


def compare(args: Namespace) -> int:
    from ..analysis import comparison
    from ..views import as_json
    from ..views.compare import show_comparison

    monitor = args.monitor or (args.metric if args.mode else None)
    result = comparison.compare(judged(_find(args.paths), monitor, args.mode), args.metric)
    if args.json:
        print(as_json.dumps(as_json.compared(result)))
    else:
        show_comparison(result, args.paths, args.metric)
    return 0


def watch(args: Namespace) -> int:
    from ..views import watch

    if not 0 < args.interval <= 3600:
        raise UsageError(f"--interval must be above 0 and at most 3600, not {args.interval}")
    watch.watch(_newest(args.path), args.interval)
    return 0


def html(args: Namespace) -> int:
    from ..views.page import write_page

    write_page(
        judged(_find(args.paths), args.monitor, args.mode), _output(args.output), share=args.share
    )
    print(printable(args.output))
    return 0


def export(args: Namespace) -> int:
    from ..views.export import export

    runs = _find([args.path])
    if runs[1:] and not args.all:
        count, runs = len(runs), [_newest(args.path)]
        notify(f"this is only the newest of {count} runs, {runs[0].path}. --all exports them all")
    options = {"system": args.system, "named": args.all}
    file_format = args.format or ("jsonl" if str(args.output).endswith(".jsonl") else "csv")
    if args.output in (None, "-", "/dev/stdout"):
        export(runs, sys.stdout, file_format, args.rank, **options)
        return 0
    with atomic_file(_output(args.output)) as file:
        text = io.TextIOWrapper(file, encoding="utf-8", newline="")
        export(runs, text, file_format, args.rank, **options)
        text.detach()
    return 0


def _output(name: str) -> Path:
    """An atomic write replaces what has the name, which must not be a folder, device or link."""
    path = Path(name).resolve()
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write to {name}: it is not a regular file")
    return path


def sync(args: Namespace) -> int:
    from ..delivery.sync import sync
    from ..trackers.registry import resolve

    if not (trackers := resolve(args.report_to)):
        raise UsageError("--report-to names no tracker")
    code = 0
    for complete, line in sync(_newest(args.path), trackers, again=args.again):
        print(line)
        code = code if complete else 1
    return code


def import_(args: Namespace) -> int:
    from ..importers.importing import read_runs
    from ..importers.storing import store_runs
    from ..views.wording import figures

    path = Path(args.log)
    if args.log == "-":
        source, name = "standard input", "imported"
        runs = read_runs(sys.stdin.buffer, source)
    else:
        has_a_stock_name = path.name == "trainer_state.json" or "tfevents" in path.name
        name = path.resolve().parent.name if has_a_stock_name else path.resolve().stem
        source, runs = args.log, read_runs(path, args.log)
    for run, note in store_runs(runs, source, args.name or name, Path(args.log_dir)):
        words = [run.status, *figures(run.summary)[:2], *filter(None, [note])]
        print(printable(f"{run.path}: {', '.join(words)}"))
    return 0
