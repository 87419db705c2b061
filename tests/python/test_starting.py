import signal
import sys

import numpy as np
import pytest
import torch
from jupyter_client.manager import start_new_kernel

import pipewright as pw
from tests.jobs import PIPEWRIGHT, ROOT, Job, launchers, run, succeed

PROGRAM = ROOT / "tests/python/program.py"


@pytest.fixture(scope="module")
def losses():
    return succeed(sys.executable, PROGRAM).losses


def test_under_torchrun(losses):
    assert succeed(*launchers(2)["torchrun"][:-1], PROGRAM).losses == pytest.approx(losses, abs=1e-5)


def test_an_uncaught_exception_has_one_traceback_and_is_printed_last():
    outcome = run(*launchers(2)["pipewright"], sys.executable, PROGRAM, 3, 0)
    assert outcome.err.count("Traceback") == 1
    assert outcome.err.endswith("failed first: LookupError: the logger is out of ink\n")


def test_ctrl_c_ends_the_ranks_that_launch_started():
    script = "import pipewright as pw; from tests.python.program import train; pw.launch(lambda: train(10**9), 2)"
    with Job(sys.executable, "-c", f"import signal; signal.signal(2, signal.default_int_handler); {script}") as job:
        job.await_output("loss")
        job.process.send_signal(signal.SIGINT)
        assert job.finish(20).err.endswith("KeyboardInterrupt\n")


def test_a_rank_that_crashes_is_named():
    with pytest.raises(pw.Error, match=r"rank 0 .* signal 9"):
        pw.launch(lambda: signal.raise_signal(signal.SIGKILL), 1)


def test_from_a_jupyter_kernel_that_has_used_tensors(losses):
    manager, client = start_new_kernel()
    try:
        cells = [
            PROGRAM.read_text().partition("if __name__")[0],
            "torch.randn(512, 512, requires_grad=True).matmul(torch.ones(512, 512)).sum().backward()",
            f"assert [abs(loss - {losses[-1]}) < 1e-5 for loss in pw.launch(train, 2)] == [True, True]",
            "pw.launch(lambda: train(fails_on=1), 2)",
        ]
        *good, bad = (client.execute_interactive(cell, timeout=120)["content"] for cell in cells)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert [reply["status"] for reply in good] == ["ok"] * 3
    assert (bad["ename"], bad["evalue"]) == ("LookupError", "the logger is out of ink")
    assert "on rank 1" in "".join(bad["traceback"])


def test_the_package_has_the_commands_version():
    assert succeed(PIPEWRIGHT, "--version").out == f"pipewright {pw.__version__}\n"


def test_keywords_mean_the_same_after_text():
    fields = {"report_dir": None, "ddp": True, "assign": [{"module": "a", "partition": 0}, "b:1"]}
    assert pw.Config("partitions=2", **fields).to_string() == pw.Config(partitions=2, **fields).to_string()


def test_a_config_takes_pythons_own_values():
    wrapped = {"enabled": True, "parameters": {"microbatches": 4, "device": torch.device("cpu")}}
    config = pw.Config(wrapped, microbatches=np.int64(8), skip_rewrites=["attention", "dropout"])
    assert config.to_string() == 'microbatches: 8 skip_rewrites: "attention+dropout" device: CPU'
    with pytest.raises(TypeError, match="load_config"):
        pw.Config(ROOT / "job.json")
    with pytest.raises(TypeError, match="join"):
        pw.World()
