"""Planning without devices: pw.trace, `pipewright plan --model`, and hardware profiles."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import pipewright as pw
from tests.jobs import PIPEWRIGHT, ROOT

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "torch_dtype": "bfloat16",
    "num_hidden_layers": 4,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
}
LAYER_WEIGHTS = 2 * 4096 * (4096 + 1024) + 3 * 4096 * 14336


def pipewright(*words):
    environment = os.environ | {"PIPEWRIGHT_PYTHON": sys.executable}
    return subprocess.run([PIPEWRIGHT, *map(str, words)], capture_output=True, text=True, timeout=300, env=environment)


def planned(*words):
    result = pipewright("plan", "--json", *words)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    with torch.device("meta"):
        net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, use_cache=False))
    file = tmp_path_factory.mktemp("trace") / "trace.pb"
    ids = torch.ones(8, 2048, dtype=torch.long)
    pw.trace(net, ids, lambda rows: net(rows, labels=rows).loss, "hardware=h100,bf16=true").save(file)
    assert all(tensor.is_meta for tensor in (*net.parameters(), *net.buffers()))
    return file


def test_a_config_file_is_enough_to_choose_a_layout(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    found = planned("--model", tmp_path, "--sequence-length=2048", "--batch-size=16", "-n=8", "--hardware=h100")
    chosen, plan = found["chosen"], found["plan"]
    assert "bf16=true" in chosen["config"]
    assert chosen["step_seconds"] == min(one["step_seconds"] for one in found["splits"] if "step_seconds" in one)
    assert chosen["tokens_per_second"] == pytest.approx(16 * 2048 / 8 / chosen["step_seconds"])
    for_each_token = 6 * (4 * LAYER_WEIGHTS + 4096 * 32000) + 4 * 6 * 4096 * 2048
    assert plan["flops"] == pytest.approx(16 * 2048 * for_each_token, rel=0.01)
    assert 0.2 < chosen["share_of_peak"] < 0.8


def test_the_config_to_paste_gives_the_same_plan(trace):
    chosen = planned(trace, "-n=4", "--config=layout=auto")["chosen"]
    again = planned(trace, "-n=4", "--config", chosen["config"])["chosen"]
    assert again["step_seconds"] == pytest.approx(chosen["step_seconds"], rel=0.01)


def test_a_trace_is_priced_again_for_other_hardware(trace):
    def seconds(hardware):
        return planned(trace, "-n=1", "--config=memory_limit=1TiB", "--hardware", hardware)["chosen"]["step_seconds"]

    assert seconds("a100") > 2 * seconds("h100") > 2 * seconds("h200")
    assert seconds(ROOT / "tests/formats/1-hardware/hardware.txtpb") > 100 * seconds("a100")


@pytest.mark.parametrize("setting", ["bf16=false", "rewrites=false", "tensor_parallel_degree=3", "microbatches=3"])
def test_a_setting_that_the_trace_cannot_answer_for_is_an_error(trace, setting):
    result = pipewright("plan", trace, "-n=3", "--config", setting)
    assert result.returncode == 1
    assert "the trace cannot answer for" in result.stderr


def test_the_experts_of_a_mixture_are_counted(tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 65536, "vocab_size": 8}
    with torch.device("meta"):
        net = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, num_experts_per_tok=2))
    ids = torch.ones(1, 16, dtype=torch.long)
    pw.trace(net, ids, lambda rows: net(rows, labels=rows).loss, ranks=1).save(tmp_path / "trace.json")
    flops = json.loads((tmp_path / "trace.json").read_text())["flops"]
    assert flops == pytest.approx(6 * 16 * 2 * 3 * 64 * 65536, rel=0.01)


def test_a_model_that_cannot_be_traced_gets_a_message(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    result = pipewright("plan", "--model", tmp_path, "--sequence-length=8", "--batch-size=8", "-n=2")
    assert result.returncode == 1
    assert "does not train on tokens alone" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_calibrated_profile_plans_a_job(tmp_path):
    profile = tmp_path / "mine.txtpb"
    assert pipewright("calibrate", "--output", profile).returncode == 0
    config = f"layout=auto,hardware={profile},report_dir={tmp_path}"
    result = pipewright("train", "-n=2", "--data", ROOT / "README.md", "--steps=3", "--config", config)
    assert "measured by `pipewright calibrate`" in result.stdout, result.stderr
    report = (tmp_path / "report.html").read_text()
    assert "share of the peak" in report
    assert "At step 3 the loss is" in report
