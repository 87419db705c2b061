"""`pipewright train` on a model of transformers."""

import json
import re

import peft
import pytest
import tokenizers
import torch
import transformers as hf

import pipewright as pw
from pipewright._fine_tune import data
from tests.jobs import PIPEWRIGHT, run, succeed

WORDS = ["<end>", "<unknown>", "one", "two", "three", "four", "user", "assistant", "é"]
TEXT = "one two three four é\n" * 40


@pytest.fixture(scope="module")
def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unknown>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    template = "{% for one in messages %}{{ one.role }} {{ one.content }} <end> {% endfor %}"
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=template)


@pytest.fixture
def train(tokenizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=len(WORDS), eos_token_id=0, **sizes)).save_pretrained("tiny")
    tokenizer.save_pretrained("tiny")
    (tmp_path / "book.txt").write_text(TEXT)
    return [PIPEWRIGHT, "train", "--model", "tiny", "--data=book.txt", "--sequence-length=12", "--batch-size=4"]


def test_an_adapter_learns_resumes_and_loads(train, tokenizer):
    train += ["--lora", "--learning-rate=0.02", "--checkpoint-dir=run", "--eval-data=book.txt"]
    first = succeed(*train, "-n=2", "--steps=20").out
    second = succeed(*train, "--steps=60", "--output=tuned", "--prompt=three four").out
    assert "resumed after step 20" in second
    assert "sample:\nthree four é one two three" in second

    held_out = [float(re.findall(r"held-out loss (\S+)", out)[-1]) for out in (first, second)]
    assert held_out[1] < held_out[0] < float(re.search(r"first loss ([\d.]+)", first)[1])
    rows, _ = data.tokenize(data.Path("book.txt"), tokenizer, 12)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("tuned")
    assert loaded(**data.collate(rows)).loss.item() == pytest.approx(held_out[1], abs=1e-4)


def test_a_fault_is_one_line_before_any_rank_starts(train):
    outcome = run(*train, "-n=2", "--config=partitions=3")
    assert outcome.status == 1
    assert re.fullmatch(r"pipewright: config: [^\n]*partitions=3[^\n]*\n", outcome.err)


def test_records_become_rows(tokenizer, tmp_path):
    records = [
        {"text": "one é", "id": 7},
        {"prompt": "one two ", "completion": "three"},
        {"messages": [{"role": "user", "content": "four"}]},
    ]
    file = tmp_path / "chats.JSONL"
    file.write_text("\r\n\r\n".join(map(json.dumps, records)), encoding="utf-8-sig", newline="")
    batch = data.collate(data.tokenize(file, tokenizer, 8)[0])
    assert batch["input_ids"].tolist() == [[2, 8, 0, 0], [2, 3, 4, 0], [6, 5, 0, 0]]
    assert batch["labels"].tolist() == [[2, 8, 0, -100], [-100, -100, 4, 0], [6, 5, 0, -100]]


@pytest.mark.parametrize(
    ("name", "contents", "fault"),
    [
        ("a.txt", b" \n", "is empty"),
        ("a.txt", "é".encode("cp1252"), "not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "zero bytes"),
        ("a.jsonl", b'{"text": "one"}\n{"text": one}', "line 2, is not JSON"),
        ("a.jsonl", b'{"question": "one"}', r"line 1, has the fields \['question'\]"),
        ("a.jsonl", b'{"text": "one", "prompt": "two", "completion": "three"}', "exactly one of"),
        ("a.json", b'[{"text": "one"}]', "is a JSON list"),
    ],
)
def test_data_that_cannot_be_read_is_refused(name, contents, fault, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(pw.Error, match=fault):
        data.read(tmp_path / name)
