"""On the `transformers` workloads too, every contestant must do the plain model's work. `make test-bench` runs this."""

import dataclasses
import signal
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from toys import PROGRAMS, TRANSFORMERS_TOYS

import pipewright as pw
from bench.race import RANKS, by_hand
from bench.race.contestant import Entry
from bench.race.front_worker import Front
from bench.race.heat import run_heat
from bench.race.lineup import BY_HAND_MODELS
from bench.race.onednn import LINEARS, linear_layers
from bench.race.peak import step_flops
from bench.race.transformers_task import IGNORED_LABEL, make_transformers_task
from bench.race.worker import join_group, make_trainer
from bench.race.workload import MAX_GRADIENT_NORM


def gradients_of(module):
    parameters = module.named_parameters(remove_duplicate=False)
    return {name: parameter.grad for name, parameter in parameters if parameter.grad is not None}


def assert_as_plain(workload, loss, gradients, who):
    task = make_transformers_task(workload)
    expected = task.net(**task.batch).loss
    expected.backward()
    torch.testing.assert_close(
        (loss, gradients),
        (expected.item(), gradients_of(task.net)),
        rtol=1e-4,
        atol=1e-6,
        msg=lambda text: f"{who} on {workload.model}: {text}",
    )


def compare_two_ranks(folder):
    signal.alarm(120)  # ends a rank that hangs
    torch.set_num_threads(1)
    world = pw.World.join()
    join_group(folder, world.rank())
    for workload in TRANSFORMERS_TOYS.values():
        ddp = make_trainer("ddp", workload, {})
        loss = torch.tensor(ddp.compute_gradients())
        dist.all_reduce(loss)
        assert_as_plain(workload, loss.item() / RANKS, gradients_of(ddp.module.module), "ddp")

        for config in ("microbatches=4", "ddp=true,microbatches=2"):
            front = Front(world, workload, config)
            loss = front.compute_gradients()
            assert_as_plain(workload, loss, front.model.gather_gradients(), config)
    dist.destroy_process_group()


class GradientTest(unittest.TestCase):
    def assert_peer_is_plain(self, contestant, workload, linear="blas"):
        with self.subTest(contestant=contestant, model=workload.model, linear=linear):
            trainer = make_trainer(contestant, workload, {})
            with linear_layers(linear):
                loss = trainer.compute_gradients()
            assert_as_plain(workload, loss, gradients_of(trainer.module), contestant)

    def test_one_process_with_every_matrix_library(self):
        for workload in TRANSFORMERS_TOYS.values():
            for linear in LINEARS:
                self.assert_peer_is_plain("single", workload, linear)

    def test_the_losses_tuned_by_hand(self):
        self.assertCountEqual(by_hand.LOSSES, BY_HAND_MODELS)
        for model in BY_HAND_MODELS:
            for linear in LINEARS:
                self.assert_peer_is_plain("by_hand", TRANSFORMERS_TOYS[model], linear)

    def test_the_loss_that_is_handed_to_the_compiler(self):
        with mock.patch("torch.compile", side_effect=lambda loss: loss) as compiler:
            self.assert_peer_is_plain("compiled", TRANSFORMERS_TOYS["llama"])
        compiler.assert_called_once()

    def test_ddp_and_pipewright_on_two_ranks(self):
        with tempfile.TemporaryDirectory() as folder:
            pw.launch(lambda: compare_two_ranks(Path(folder)), RANKS)


class BatchTest(unittest.TestCase):
    def test_chat_rows_are_shuffled_and_labelled_in_their_second_half(self):
        batch = make_transformers_task(TRANSFORMERS_TOYS["llama_chat"]).batch
        lengths = batch["attention_mask"].sum(1).tolist()
        self.assertEqual(sorted(lengths), list(range(2, 17, 2)))
        self.assertNotEqual(sorted(lengths), lengths)
        for labels, length in zip(batch["labels"], lengths, strict=True):
            self.assertEqual((labels != IGNORED_LABEL).nonzero()[:, 0].tolist(), list(range(length // 2, length)))

    def test_the_ranks_have_different_numbers_of_labels(self):
        for model in BY_HAND_MODELS:
            task = make_transformers_task(TRANSFORMERS_TOYS[model])
            counts = {int((task.part(rank, RANKS).batch["labels"] != IGNORED_LABEL).sum()) for rank in range(RANKS)}
            self.assertEqual(len(counts), RANKS, model)

    def test_padding_counts_as_work_and_frozen_weights_save_some(self):
        llama, chat, lora = (step_flops(TRANSFORMERS_TOYS[model]) for model in ("llama", "llama_chat", "lora"))
        self.assertEqual(chat, llama)
        self.assertLess(lora, llama)


class HeatTest(unittest.TestCase):
    def test_the_workers_clip_and_update_as_the_plain_model_does(self):
        self.assert_as_plain(
            "llama_chat",
            [Entry("pipewright", {"ddp": "true", "microbatches": 2}), Entry("by_hand", {"linear": "onednn"})],
        )

    def test_so_do_the_sharded_peers(self):
        self.assert_as_plain("llama", [Entry("fsdp2"), Entry("dtensor")])

    def assert_as_plain(self, model, entries):
        workload = dataclasses.replace(TRANSFORMERS_TOYS[model], learning_rate=0.1, steps_per_turn=4)
        task = make_transformers_task(workload)
        optimizer = torch.optim.AdamW(task.net.parameters(), workload.learning_rate)
        norms = []
        for _ in range(1 + workload.steps_per_turn):
            loss = task.net(**task.batch).loss
            loss.backward()
            norms.append(torch.nn.utils.clip_grad_norm_(task.net.parameters(), MAX_GRADIENT_NORM))
            optimizer.step()
            optimizer.zero_grad()
        self.assertGreater(max(norms[:-1]), MAX_GRADIENT_NORM)

        results = run_heat(entries, workload, 1, PROGRAMS)
        for result in results:
            self.assertAlmostEqual(result.losses[0], loss.item(), delta=1e-3, msg=result.entry)
            self.assertGreater(result.first_step_seconds, 0)
