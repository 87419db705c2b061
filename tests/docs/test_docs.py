"""The manual's code is compiled or run, and its links and make targets exist."""

import re
import sys
import textwrap

import pytest

import pipewright as pw
from tests.jobs import BUILD, PIPEWRIGHT, ROOT, launchers, succeed

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
COMPILED = ["examples/quickstart.cc", "tests/docs/snippets.cc", "tests/install/consumer/CMakeLists.txt"]
# What the Python blocks take for granted. A block that needs TRL is marked `py`, and is not run.
PRELUDE = """
import torch, transformers, pipewright as pw
torch.manual_seed(0)
name = folder = "tiny"
config = transformers.AutoConfig.from_pretrained(name)
prompt = torch.randint(11, (8, 4))
batches = [{"input_ids": prompt, "labels": prompt}] * 2
dataset = [{"input_ids": row, "labels": row} for row in prompt]
pairs = [{"chosen": batches[0], "rejected": {"input_ids": prompt.flip(1), "labels": prompt.flip(1)}}]
texts = [{key: {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)} for key in ("queries", "passages")}]
"""


def blocks(*languages):
    fences = [fence for page in PAGES for fence in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)]
    found = [code for language, code in fences if language in languages]
    assert found
    return found


def unindented(text):
    return "\n".join(line.strip() for line in text.splitlines())


@pytest.mark.parametrize("code", blocks("cpp", "cmake"), ids=lambda code: textwrap.shorten(code, 40))
def test_cpp_is_part_of_what_the_build_compiles(code):
    assert any(unindented(code) in unindented((ROOT / file).read_text()) for file in COMPILED)


def test_cpp_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.json").write_text(*blocks("json"))
    assert 'module: "h.3"' in succeed(*launchers(2)["pipewright"], BUILD / "bin/docs_snippets").out
    assert (tmp_path / "plan.txtpb").exists()
    (tmp_path / "mine.txtpb").write_text(*(code for code in blocks("text") if "flops_per_second" in code))
    assert "my accelerator" in succeed(PIPEWRIGHT, "plan", "trace.pb", "-n=8", "--hardware=mine.txtpb").out
    assert (tmp_path / "run/checkpoint-000001").exists()


def test_python_runs(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    config = transformers.GPT2Config(vocab_size=11, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    script = "\n".join([PRELUDE, *blocks("python"), "assert result.loss > 0 and len(tokens) == 8"])
    succeed(*launchers(2)["pipewright"], sys.executable, "-c", script)
    for graph in ("graph-recorded.txt", "graph-optimized.txt"):
        assert (tmp_path / "example" / graph).read_text() in blocks("text")


def test_the_readme_shows_the_python_example():
    assert (ROOT / "examples/quickstart.py").read_text() in blocks("python")


def test_configs_are_read():
    for code in blocks("json", "textproto"):
        assert "assign" in pw.parse_config(code).to_string()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_targets_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"```.*?```", "", text, flags=re.S)
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    targets = " ".join(re.findall(r"^\.PHONY:(.*)", (ROOT / "Makefile").read_text(), re.M)).split()
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)(?=`|$| +[#A-Z])", text, re.M)) <= set(targets)
