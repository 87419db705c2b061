"""A published GPT-2 in Pipewright, against the same in transformers."""

import filecmp
import re
import shutil
import signal
import tempfile
import unittest
from pathlib import Path

import numpy
import torch
import transformers
from huggingface_hub import snapshot_download

from tests.jobs import BUILD, PIPEWRIGHT, ROOT, Job, eventually, succeed


def pipewright(*arguments):
    return succeed(PIPEWRIGHT, *arguments, seconds=900).out


def load(folder):
    model, report = transformers.GPT2LMHeadModel.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"], report
    return model.eval()


class DistilGpt2Test(unittest.TestCase):
    def setUp(self):
        self.weights = Path(
            snapshot_download(
                "distilbert/distilgpt2",
                allow_patterns=["model.safetensors", "config.json", "tokenizer.json", "vocab.json", "merges.txt"],
            )
        )
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        text = "".join(page.read_text() for page in sorted((ROOT / "docs").glob("*.md")))
        self.ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(self.weights)(text, verbose=False).input_ids)

    def test_logits_losses_and_exported_weights_match(self):
        batches = self.ids[: 20 * 4 * 64].view(20, 4, 64).clone()
        torch.save(batches, self.folder / "batches.pt")
        pipewright("launch", "-n", 2, BUILD / "bin/hub_fine_tune", self.weights, self.folder)
        logits, losses = torch.load(self.folder / "results.pt")

        model = load(self.weights)
        logit_error = (model(batches[0]).logits - logits).abs().max().item()
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
        expected = []
        for batch in batches:
            loss = model(batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            expected.append(loss.item())
        loss_error = (torch.tensor(expected) - losses).abs().max().item()
        print(f"largest errors: logits {logit_error:.1e}, losses {loss_error:.1e}")
        self.assertLess(logit_error, 1e-3)
        self.assertLess(loss_error, 1e-3)

        pipewright("checkpoint", "export", self.folder, "--output", self.folder / "model.safetensors")
        shutil.copy(self.weights / "config.json", self.folder)
        tuned = (net(batches[0], labels=batches[0]).loss.item() for net in (load(self.folder), model))
        self.assertAlmostEqual(*tuned, delta=1e-3)

    def test_the_command_fine_tunes_it_into_a_folder_that_transformers_loads(self):
        held_out = self.ids[None, :65]
        numpy.save(self.folder / "ids.npy", self.ids[:500].numpy())
        numpy.save(self.folder / "held_out.npy", held_out.numpy())
        data = ("--data", self.folder / "ids.npy", "--eval-data", self.folder / "held_out.npy")
        sizes = ("--steps=5", "--batch-size=4", "--sequence-length=64")
        printed = pipewright(
            "train", "-n", 2, "--weights", self.weights, "--output", self.folder / "tuned", *data, *sizes
        )
        before, after = (
            load(folder)(held_out, labels=held_out).loss.item() for folder in (self.weights, self.folder / "tuned")
        )
        self.assertLess(after, before)
        self.assertAlmostEqual(float(re.search(r"held-out loss (\S+)", printed)[1]), after, delta=1e-3)

    def test_stopped_by_a_signal_beside_other_checkpoints_it_ends_as_if_left_alone(self):
        numpy.save(self.folder / "ids.npy", self.ids.numpy())
        shared = self.folder / "shared"
        for name in ("checkpoint-500", "checkpoint-100000", "checkpoint-100500"):
            load(self.weights).save_pretrained(shared / name)
        theirs = {file: (file.stat().st_mtime_ns, file.stat().st_size) for file in shared.glob("*/*")}

        def command(folder):
            files = ("--weights", self.weights, "--data", self.folder / "ids.npy", "--checkpoint-dir", folder)
            sizes = ("--steps=12", "--batch-size=4", "--sequence-length=64", "--checkpoint-every=2")
            return ("train", "-n", 2, *files, *sizes, "--checkpoint-in-background", "--output", f"{folder}.safetensors")

        with Job(PIPEWRIGHT, *command(shared)) as job:
            eventually((shared / "checkpoint-000002").exists, 300)
            job.signal_group(signal.SIGTERM)
            stopped = job.finish()
        self.assertIn('It holds "checkpoint-100000", "checkpoint-100500", "checkpoint-500"', stopped.err)
        step = re.search(r"stopped by a signal after step (\d+)", stopped.out)[1]
        resumed, calm = pipewright(*command(shared)), pipewright(*command(self.folder / "calm"))
        self.assertIn(f"resumed after step {step}", resumed)

        losses = [re.search(r"last loss ([\d.]+)", printed)[1] for printed in (resumed, calm)]
        print(f"stopped after step {step}; last losses {losses}")
        self.assertEqual(*losses)
        self.assertTrue(
            filecmp.cmp(self.folder / "shared.safetensors", self.folder / "calm.safetensors", shallow=False)
        )
        self.assertEqual({file: (file.stat().st_mtime_ns, file.stat().st_size) for file in theirs}, theirs)
        self.assertEqual(len(list(shared.iterdir())), 5)
