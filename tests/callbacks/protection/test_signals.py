"""Stop signals in a loop that has worker processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
import pytest

from mlx_report import Protector, Reporter, find_runs, get_resume_checkpoint
from tests.support.processes import environment, python, script


@pytest.fixture(autouse=True)
def default_ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def train(log_dir="out", fails_at=None, after_update=False, error=RuntimeError, compiled=False):
    """Train, and return the weights. In step `fails_at`, Ctrl-C comes and the loader raises."""
    mx.random.seed(0)
    model = nn.Linear(2, 1)
    optimizer = optim.Adam(0.1)
    optimizer.init(model.trainable_parameters())

    def update(x):
        _, gradients = nn.value_and_grad(model, lambda: model(x).square().mean())()
        optimizer.update(model, gradients)

    if compiled:
        state = [model.state, optimizer.state]
        update = mx.compile(update, state, state)
    reporter = Reporter(log_dir=log_dir)
    with Protector(model, optimizer, reporter, resume=True, save_every=4) as protector:
        for step in protector.steps(10):
            if step != fails_at or after_update:
                update(mx.random.normal((4, 2)))
            if step == fails_at:
                signal.raise_signal(signal.SIGINT)
                raise error("worker exited unexpectedly")
    return model.weight.tolist()


@pytest.mark.parametrize("error", [RuntimeError, EOFError, KeyboardInterrupt])
def test_a_loader_that_fails_at_ctrl_c_loses_no_finished_step(error):
    with pytest.raises(KeyboardInterrupt):
        train(fails_at=7, error=error)
    assert find_runs()[0].status == "interrupted"
    assert get_resume_checkpoint("out").name == "0000006"
    assert train() == train("whole")


@pytest.mark.parametrize("compiled", [False, True])
def test_a_half_done_step_does_not_replace_an_exact_checkpoint(compiled):
    with pytest.raises(KeyboardInterrupt):
        train(fails_at=7, after_update=True, compiled=compiled)
    assert get_resume_checkpoint("out").name == "0000004"
    assert train(compiled=compiled) == train("whole", compiled=compiled)


@pytest.mark.parametrize("step", [1, 3])
def test_a_half_done_step_is_saved_when_there_is_nothing_else(step, caplog):
    with pytest.raises(KeyboardInterrupt):
        train(fails_at=step, after_update=True)
    assert int(get_resume_checkpoint("out").name) == step - 1
    train()
    assert "not exact" in caplog.text
    assert [run.status for run in find_runs()] == ["finished"]


def test_an_error_without_a_signal_still_fails_the_run():
    protector = Protector(nn.Linear(1, 1), optim.SGD(0.1), Reporter())
    with pytest.raises(ZeroDivisionError), protector:
        for step in protector.steps(5):
            step / (step - 3)
    assert find_runs()[0].status == "failed"
    assert get_resume_checkpoint(".") is None


@pytest.mark.slow
def test_ctrl_c_with_a_torch_loader_whose_workers_were_spawned():
    Path("loop.py").write_text(
        """
import os, signal, time, torch
class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        if index == 5:
            while not os.path.exists("waiting"):
                time.sleep(0.01)
            os.killpg(0, signal.SIGINT)
            time.sleep(60)
        return index
if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    import mlx.nn as nn, mlx.optimizers as optim
    from mlx_report import Protector, Reporter
    loader = torch.utils.data.DataLoader(Rows(), num_workers=1, multiprocessing_context="spawn")
    batches = iter(loader)
    with Protector(nn.Linear(2, 1), optim.SGD(0.1), Reporter()) as protector:
        for step in protector.steps(100):
            if step == 6:
                open("waiting", "w").close()
            next(batches)
"""
    )
    command = [sys.executable, "loop.py"]
    subprocess.run(command, env=environment(), start_new_session=True, timeout=300, check=False)
    assert find_runs()[0].status == "interrupted"
    assert get_resume_checkpoint(".").name == "0000005"


@pytest.mark.parametrize("owns_process", [False, True])
def test_forked_workers_end_at_sigterm_and_leave_the_parent_alone(owns_process):
    program = f"""
        import multiprocessing, time
        from mlx_report import Reporter
        from mlx_report.callbacks.protection.session import RunSession
        codes = set()
        with RunSession(Reporter().start(), owns_process={owns_process}) as session:
            with session.deferring_signals():
                for delay in [0] * 20 + [0.1]:
                    worker = multiprocessing.get_context("fork").Process(
                        target=time.sleep, args=(20,)
                    )
                    worker.start()
                    time.sleep(delay)
                    worker.terminate()
                    worker.join()
                    codes.add(worker.exitcode)
                    assert codes == {{-signal.SIGTERM}}, codes
                time.sleep(0.7)  # Long enough for the watcher to announce a stop.
    """
    assert "stopping" not in python(program).stderr
    assert find_runs()[0].status == "finished"


def test_forked_workers_outlive_a_ctrl_c_so_that_the_step_can_finish():
    program = script("""
        import multiprocessing, os, time
        import mlx.nn as nn, mlx.optimizers as optim
        from mlx_report import Protector, Reporter
        def load(step):
            if step == 3:
                os.killpg(0, signal.SIGINT)
                time.sleep(0.1)
        with Protector(nn.Linear(2, 1), optim.SGD(0.1), Reporter()) as protector:
            with multiprocessing.get_context("fork").Pool(1) as pool:
                for step in protector.steps(9):
                    pool.apply_async(load, [step]).get(20)
    """)
    command = [sys.executable, os.fspath(program)]
    subprocess.run(command, env=environment(), start_new_session=True, timeout=300, check=False)
    assert get_resume_checkpoint(".").name == "0000003"


def test_a_signal_in_the_last_step_leaves_a_finished_run():
    protector = Protector(nn.Linear(1, 1), optim.SGD(0.1), Reporter())
    with pytest.raises(KeyboardInterrupt), protector:
        for _ in protector.steps(1):
            signal.raise_signal(signal.SIGINT)
    assert find_runs()[0].status == "finished"


def test_workers_that_die_during_the_save_do_not_break_it(monkeypatch):
    def raise_like_torch(number, frame):
        raise RuntimeError("DataLoader worker is killed by signal")

    def fsync(descriptor):
        if Path("signalled").exists():
            signal.raise_signal(signal.SIGCHLD)

    monkeypatch.setattr("mlx_report.utils.files.sync_to_drive", fsync)
    before = signal.signal(signal.SIGCHLD, raise_like_torch)
    protector = Protector(nn.Linear(1, 1), optim.SGD(0.1), Reporter())
    try:
        with pytest.raises(KeyboardInterrupt), protector:
            for _ in protector.steps(5):
                signal.raise_signal(signal.SIGINT)
                Path("signalled").touch()
    finally:
        restored = signal.signal(signal.SIGCHLD, before)
    assert get_resume_checkpoint(".").name == "0000001"
    assert restored is raise_like_torch
