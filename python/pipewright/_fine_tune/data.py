"""Text and JSON Lines, as batches of tokens."""

import dataclasses
import json
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from pipewright._error import Error

IGNORED = -100
_RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json")
_FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [{"role": ..., "content": ...}, ...]}'
_CHARACTERS_AT_ONCE = 1 << 20


@dataclasses.dataclass(frozen=True)
class Row:
    ids: Tensor
    first_label: int = 0
    """The tokens before this one are a prompt, which is not trained on."""


def _is_conversation(value: object) -> bool:
    def is_message(one: object) -> bool:
        return isinstance(one, dict) and all(isinstance(one.get(key), str) for key in ("role", "content"))

    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        fault = getattr(error, "msg", error)
        raise Error(f"{where} is not JSON: {fault}. Each line must be one whole object: {_FORMS}.") from None
    if not isinstance(record, dict):
        raise Error(f"{where} is a JSON {type(record).__name__}. Each line must be one object: {_FORMS}.")
    forms = [
        {"text": record["text"]} if isinstance(record.get("text"), str) else None,
        {"messages": record["messages"]} if _is_conversation(record.get("messages")) else None,
        record if all(isinstance(record.get(key), str) for key in ("prompt", "completion")) else None,
    ]
    found = [form for form in forms if form is not None]
    if len(found) != 1:
        raise Error(f"{where} has the fields {list(record)}. It must be exactly one of {_FORMS}, with text for values.")
    return found[0]


def read(file: Path) -> str | list[dict[str, Any]]:
    """Returns a file's text, or the records of JSON Lines."""
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise Error(f"cannot read {file}: {error.strerror}. Name a file of text or JSON Lines.") from None
    except UnicodeDecodeError as error:
        raise Error(f"{file} is not UTF-8 text, at byte {error.start}. Save it as UTF-8, uncompressed.") from None
    if "\0" in text:
        raise Error(f"{file} has zero bytes, as UTF-16 and token ids do. Give the text itself, as UTF-8.")
    if not text.strip():
        raise Error(f"{file} is empty. Name a file of text or JSON Lines.")
    if file.suffix.lower() not in _RECORD_SUFFIXES:
        return text
    return [_parse(line, f"{file}, line {i},") for i, line in enumerate(text.split("\n"), 1) if line.strip()]


def _rows_of_text(text: str, tokenizer: Any, length: int) -> list[Row]:
    """A tokenizer needs a hundred times the memory of its text, so it gets that in pieces that end with a line."""
    pieces, start = [], 0
    while start < len(text):
        end = text.find("\n", start + _CHARACTERS_AT_ONCE) + 1 or len(text)
        ids = tokenizer(text[start:end], add_special_tokens=start == 0, verbose=False).input_ids
        pieces.append(torch.tensor(ids, dtype=torch.int32))
        start = end
    return [Row(ids) for ids in torch.cat(pieces).split(length)]


def _row_of_record(record: dict[str, Any], tokenizer: Any, length: int) -> Row:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    prompt = []
    if "messages" in record and "completion" not in record:
        if tokenizer.chat_template is None:
            raise Error('the data has "messages", but the tokenizer has no chat template. Give "text" instead.')
        text = tokenizer.apply_chat_template(record["messages"], tokenize=False)
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    elif "completion" in record:
        prompt = tokenizer(record["prompt"], verbose=False).input_ids
        ids = tokenizer(record["prompt"] + record["completion"], verbose=False).input_ids + end
    else:
        ids = tokenizer(record["text"], verbose=False).input_ids
        ids += end if ids[-1:] != end else []
    # A token that spans the end of the prompt belongs to the completion.
    shared = next((i for i, (a, b) in enumerate(zip(prompt, ids, strict=False)) if a != b), len(prompt))
    return Row(torch.tensor(ids[:length], dtype=torch.int32), shared)


def tokenize(file: Path, tokenizer: Any, length: int) -> tuple[list[Row], str]:
    """Returns the rows that have a token to predict, and a sentence about them."""
    contents = read(file)
    if isinstance(contents, str):
        rows, remark = _rows_of_text(contents, tokenizer, length), ""
    else:
        rows = [_row_of_record(record, tokenizer, length + 1) for record in contents]
        cut = sum(len(row.ids) > length for row in rows)
        rows = [Row(row.ids[:length], row.first_label) for row in rows]
        remark = f"; {cut} of its {len(rows)} records are cut off at {length} tokens" if cut else ""
    rows = [row for row in rows if len(row.ids) > max(row.first_label, 1)]
    if not rows:
        raise Error(f"{file} has no token to predict among the first {length} of a row. Raise --sequence-length.")
    return rows, f"{file} gives {len(rows)} rows with {sum(len(row.ids) for row in rows)} tokens{remark}"


def collate(rows: Sequence[Row]) -> dict[str, Tensor]:
    ids = pad_sequence([row.ids.long() for row in rows], batch_first=True)
    places = torch.arange(ids.size(1))
    mask = places < torch.tensor([[len(row.ids)] for row in rows])
    is_label = mask & (places >= torch.tensor([[row.first_label] for row in rows]))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~is_label, IGNORED)}


def shuffled(rows: Sequence[Row], seed: int) -> Iterator[Row]:
    """Epoch after epoch, each in an order of its own."""
    draws = random.Random(seed)
    while True:
        yield from draws.sample(rows, len(rows))
