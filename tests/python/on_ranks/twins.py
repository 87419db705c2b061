"""The oracle: the same model twice, once spread over the job and once whole, in plain PyTorch, on the whole batch."""

import contextlib
import shutil
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import pipewright as pw

WORLD = pw.World.join()
PIPELINE = {"microbatches": 2}
REPLICAS = {"microbatches": 2, "ddp": True, "partitions": max(WORLD.size() // 2, 1)}


def hide_launcher(monkeypatch):
    """Accelerate then takes each rank for a process on its own, as the stock Trainer must be to serve as the oracle."""
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


def seeded(make):
    torch.manual_seed(7)
    return make()


def assert_same(actual, expected, tolerance=1e-9):
    """Up to that share of each tensor's largest value, and a little for those that are nothing but rounding."""
    assert actual.keys() == expected.keys()
    largest = {name: tensor.double().abs().max().item() for name, tensor in expected.items()}
    for name, tensor in expected.items():
        allowed = tolerance * (largest[name] + 1e-2 * max(largest.values()))
        torch.testing.assert_close({name: actual[name]}, {name: tensor}, rtol=0, atol=allowed)


def state_of(module):
    return {
        name: tensor.detach()
        for each in (module.named_parameters, module.named_buffers)
        for name, tensor in each(remove_duplicate=False)
    }


class Twins:
    def __init__(self, make, config=PIPELINE, **more):
        self.plain, self.spread = seeded(make), seeded(make)
        self.model = pw.DistributedModel(WORLD, self.spread, config, **more)

    def step(self, batch, loss, tolerance=1e-9):
        """`loss` takes the module and a batch."""
        result = self.model.train_step(
            pw.slice_batch(batch, self.model.replica_slice()), lambda part: loss(self.spread, part)
        )
        expected = loss(self.plain, batch)
        expected.backward()
        self.assert_same_gradients(tolerance)
        assert result.loss == pytest.approx(expected.item(), rel=tolerance)

    def assert_same_gradients(self, tolerance=1e-9):
        expected = {
            name: p.grad for name, p in self.plain.named_parameters(remove_duplicate=False) if p.grad is not None
        }
        assert_same(self.model.gather_gradients(), expected, tolerance)


@contextlib.contextmanager
def expect_warnings(*texts):
    """Rank 0 gives one warning with all these texts, or none if there are none. Advice on speed is left aside."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(one.message) for one in caught]
    own = [m for m in messages if m.startswith("Pipewright") and "idle" not in m and "reads an activation (" not in m]
    of_rank_0 = [message for message in WORLD.all_gather("\n".join(own))[0].split("\n") if message]
    assert len(of_rank_0) == (1 if texts else 0), of_rank_0
    assert all(text in of_rank_0[0] for text in texts), of_rank_0


@contextlib.contextmanager
def shared_folder():
    name = WORLD.all_gather(tempfile.mkdtemp() if WORLD.rank() == 0 else "")[0]
    yield Path(name)
    WORLD.barrier()
    if WORLD.rank() == 0:
        shutil.rmtree(name)
