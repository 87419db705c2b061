"""What each rank does with an architecture: a step, a save and a load, each compared with plain PyTorch."""

import json
import shutil
import warnings

import torch
import transformers as hf

import pipewright as pw
from tests.architectures.tiny_models import UnfitError, loss, on_meta, tiny_model, trained_once

CONFIG = {"partitions": 2, "microbatches": 2}
SHARD_BYTES = 20_000
# Most models in float64 still take their norms, their softmax or their loss in float32.
TOLERANCE = 2e-5
# Every warning of another result has these words, and no advice on speed has.
DIFFERS = "whole batch"
# An operator raises a refusal as a plain RuntimeError, so only its words tell it from a failure.
REFUSALS = ("cannot be recorded", "comes from outside the wrapped module", "of another call of the step function")


def describe(error):
    return f"{type(error).__name__}: {error}"


def gradient_fault(actual, expected):
    """Each may be off by that share of its largest value, and a little for those that are nothing but rounding."""
    if actual.keys() != expected.keys():
        return f"only one side has a gradient for {sorted(actual.keys() ^ expected.keys())}"
    largest = {name: tensor.abs().max().item() for name, tensor in expected.items() if tensor.numel()}
    floor = 1e-2 * max(largest.values())
    shares = {
        name: (actual[name] - expected[name]).abs().nan_to_num(torch.inf).max().item() / (size + floor)
        for name, size in largest.items()
    }
    worst = max(shares, key=shares.get)
    return f"the gradient of {worst} is off by {shares[worst]:.1e} of its size" if shares[worst] > TOLERANCE else ""


def assert_equal(actual, expected):
    names = sorted(actual.keys() ^ expected.keys()) or [
        name
        for name, tensor in expected.items()
        if actual[name].dtype != tensor.dtype or not torch.equal(actual[name], tensor)
    ]
    assert not names, f"{len(names)} tensors differ, such as {names[:3]}"


class Trial:
    """Each of `step`, `save` and `load` is collective, and returns a verdict with its reason or raises."""

    def __init__(self, world, name, folder):
        self.world, self.name, self.folder = world, name, folder
        self.plain, self.batch, self.expected_loss = trained_once(name)
        self.model, self.is_refused = None, False

    def step(self):
        net = tiny_model(self.name, self.plain.dtype)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.model = pw.DistributedModel(self.world, net, CONFIG)
                result = self.model.train_step(self.batch, lambda part: loss(net, part))
            except RuntimeError as error:
                self.is_refused = any(words in str(error) for words in REFUSALS)
                return "refused" if self.is_refused else "WRONG", describe(error)
        messages = [str(one.message) for one in caught]
        own = " ".join(message for message in messages if message.startswith("Pipewright") and DIFFERS in message)
        warning = self.world.all_gather(own)[0]
        expected = {n: p.grad for n, p in self.plain.named_parameters(remove_duplicate=False) if p.grad is not None}
        fault = gradient_fault(self.model.gather_gradients(), expected)
        if not abs(result.loss - self.expected_loss) <= TOLERANCE * abs(self.expected_loss):
            fault = f"the loss is {result.loss}, not {self.expected_loss}"
        if fault:
            return "warned of" if warning else "WRONG", f"{fault}. {warning}"
        assert self.model.local_parameters(), "a partition holds no parameter"
        return "exact", warning

    def stock_folder(self):
        folder = self.folder / "stock"
        if self.world.rank() == 0 and not folder.exists():
            self.plain.save_pretrained(folder, max_shard_size=SHARD_BYTES)
        return folder

    def reloaded(self, folder):
        """The seed makes the same of any weight that a folder lacks."""
        torch.manual_seed(3)
        net, report = type(self.plain).from_pretrained(folder, output_loading_info=True)
        return net.state_dict(), {(kind, key) for kind in ("missing_keys", "unexpected_keys") for key in report[kind]}

    def save(self):
        self.model.save_pretrained(self.folder / "own", max_shard_size=SHARD_BYTES)
        if self.world.rank() == 0:
            assert len(list(self.folder.glob("own/*.safetensors"))) > 1, "it wrote no shards"
            expected, usual = self.reloaded(self.stock_folder())
            actual, keys = self.reloaded(self.folder / "own")
            assert keys <= usual, sorted(keys - usual)[:3]
            assert_equal(actual, expected)
        return "ok", ""

    def load(self):
        folder = self.stock_folder()
        self.world.barrier()
        net = on_meta(self.name, self.plain.dtype)
        registered = dict(net.named_buffers())
        model = pw.DistributedModel(self.world, net, CONFIG)
        model.load_weights(folder)
        if not self.is_refused:
            model.prepare(self.batch, lambda part: loss(net, part))
        state, stored = model.gather_state(), self.plain.state_dict()
        if unsaved := self.plain._keys_to_ignore_on_save:
            stored |= {name: tensor for name, tensor in self.reloaded(folder)[0].items() if name in unsaved}
        assert_equal({name: state[name] for name in stored}, stored)
        # Buffers that are in no file are computed again, some of them in float32.
        buffers = {name: buffer for name, buffer in self.plain.named_buffers() if name in registered}
        torch.testing.assert_close({name: state[name] for name in buffers}, buffers, rtol=1e-5, atol=1e-5)
        return "ok", ""


def sweep(names, folder):
    """Rank 0 adds a line to the file `results` for each verdict, once all ranks have shown that the job goes on."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    world = pw.World.join()

    def report(name, column, verdict, reason):
        verdicts = [json.loads(text) for text in world.all_gather(json.dumps([verdict, reason]))]
        if world.rank() == 0:
            worst = next((each for each in verdicts if each[0] == "WRONG"), verdicts[0])
            with (folder / "results").open("a") as file:
                print(json.dumps([name, column, *worst]), file=file)

    for name in names:
        try:
            trial = Trial(world, name, folder / name)
        except UnfitError as error:
            report(name, "plain", "unfit", str(error))
            continue
        report(name, "plain", "ok", "")
        for column in ("step", "save", "load"):
            try:
                outcome = getattr(trial, column)()
            except Exception as error:
                outcome = "WRONG", describe(error)
            report(name, column, *outcome)
        if world.rank() == 0:
            shutil.rmtree(trial.folder, ignore_errors=True)
