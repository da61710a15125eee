"""The manual's samples run, and its links lead somewhere."""

import inspect
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import mlx_report
from mlx_report.cli import main
from mlx_report.cli.parser import build_parser
from tests.support.processes import ROOT, Job, forked, lora, run

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# The code blocks of the last release's manual, which must keep working.
RELEASED_PAGES = sorted((ROOT / "tests/.release_0_3/manual").glob("*.md"))
# The only edit that one of them needs, as the changelog gives it.
UPGRADE_STEP = ('outcome == "better"', 'outcome in ("better", "improved")')
NOT_RUN = ("pip ", "git ", "cd ", "make ")  # They install, or run these very tests.


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def has_samples(page):
    # tests/callbacks/test_trainers.py runs those of trainers.md.
    return page.name != "trainers.md" and (blocks(page, "python") or blocks(page, "sh"))


def to_case(page):
    name = f"0.3/{page.name}" if page in RELEASED_PAGES else page.name
    needs_jq = "jq " in "".join(blocks(page, "sh"))
    return pytest.param(page, id=name, marks=[pytest.mark.external] if needs_jq else [])


@pytest.mark.slow
@pytest.mark.parametrize("page", list(map(to_case, [*filter(has_samples, PAGES), *RELEASED_PAGES])))
def test_the_samples_run(page, learned, tiny):
    shutil.copytree(learned, ".", dirs_exist_ok=True)
    Path("train.log").write_text("Iter 10: Train loss 2.000\n")
    placeholders = {"MODEL": str(tiny / "model"), "DATA": str(tiny / "data")}
    for line in "".join(blocks(page, "sh")).replace("\\\n", "").splitlines():
        words = [placeholders.get(word, word) for word in shlex.split(line, comments=True)]
        if line.startswith("mlx_report.lora"):
            elsewhere = [] if "--adapter-path" in words else ["--adapter-path", "short"]
            lora(
                *words[1:],
                *elsewhere,
                "--num-layers",
                "1",
                "--iters",
                "4",
                "--sample-max-tokens",
                "2",
            )
        elif line.startswith("mlx_report "):
            assert main(words[1:]) == 0
        elif line.startswith("mlx_lm."):
            Job(words[0], words[1:]).wait()
        elif not line.startswith(NOT_RUN):
            assert run("sh", "-c", line).stdout
    for block in blocks(page, "python"):
        code = block.replace(*UPGRADE_STEP) if page in RELEASED_PAGES else block
        forked(re.sub('"(MODEL|DATA)"', lambda match: repr(placeholders[match[1]]), code))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.replace(" ", "-")) for h in headings]


def test_the_reference_has_every_export():
    reference = (ROOT / "docs/api.md").read_text()
    assert [name for name in mlx_report.__all__ if not re.search(rf"\b{name}\b", reference)] == []


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.external] if name in ("vlm", "lm-lora") else [])
        for name in ["", *build_parser()._subparsers._group_actions[0].choices]
    ],
)
def test_every_help_has_an_example(command):
    output = Job("mlx_report.cli", [*command.split(), "--help"]).wait().output
    assert "example:\n  mlx_report" in output


def test_the_installed_commands_start():
    scripts = Path(sys.executable).parent
    for name in ("mlx_report", "mlx-report"):
        assert mlx_report.__version__ in run(scripts / name, "--version").stdout
    assert os.access(scripts / "mlx_report.lora", os.X_OK)


def test_every_export_and_public_member_has_a_docstring():
    exports = [getattr(mlx_report, name) for name in mlx_report.__all__]
    classes = filter(inspect.isclass, exports)
    members = [getattr(item, name) for item in classes for name in dir(item) if name[0] != "_"]
    described = [item.fget if isinstance(item, property) else item for item in exports + members]
    ours = [
        e for e in described if callable(e) and "mlx_report" in str(getattr(e, "__module__", ""))
    ]
    assert len(ours) > 150
    assert [item for item in ours if not inspect.getdoc(item)] == []
