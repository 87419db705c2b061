"""The race is fair only if every contestant does the same work. `make test-bench` runs this."""

import dataclasses
import functools
import tempfile
import time
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
from toys import PROGRAMS, TOYS

from bench.race import RANKS
from bench.race.ablation import CHANGES
from bench.race.contestant import Entry, RaceError
from bench.race.forecast import Cost, action_orders, forecast, simulate
from bench.race.gpt2 import token_loss
from bench.race.heat import run_heat
from bench.race.onednn import LINEARS, linear_layers
from bench.race.peak import step_flops
from bench.race.pipeline import LAYOUTS, Pipeline, Settings
from bench.race.task import Chain, make_task
from bench.race.tuning import climb
from bench.race.worker import join_group, unsplit

# By model and number of stages. Between them, the cuts carry every kind of value that the pieces pass on.
CUTS = {
    # Of 9 pieces, 1 follows the embeddings, 4 is the middle of a layer and 8 is the head.
    "gpt2": {2: [(1,), (4,), (8,)], 4: [(1, 4, 8), (2, 5, 7)], 6: [(1, 2, 4, 6, 8)]},
    # Of 14, 5 is the encoder's norm, 7 and 10 read the memory, and 13 is the head.
    "encoder_decoder": {2: [(3,), (8,)], 4: [(1, 6, 13), (5, 7, 11)], 6: [(2, 5, 6, 8, 10)]},
    # Of 13, 2 and 4 start a skip, and 6 and 9 end one.
    "unet": {2: [(5,), (9,)], 4: [(3, 6, 7), (2, 8, 12)], 6: [(1, 4, 5, 9, 10)]},
    "lstm": {2: [(1,), (3,)], 4: [(1, 3, 5)], 6: [(1, 2, 3, 4, 5)]},
}
MICROBATCHES = 4


def precise_task(model):
    """In double, except for the LSTM, which would then not run the kernel that it races with."""
    task = make_task(TOYS[model])
    if model == "lstm":
        return task, 1e-6
    Chain(task.pieces).double()
    inputs = tuple(tensor.double() if tensor.is_floating_point() else tensor for tensor in task.inputs)
    return dataclasses.replace(task, inputs=inputs), 1e-12


def compare_schedules(rank, model):
    reference, tolerance = precise_task(model)
    plain = Chain(reference.pieces)
    parts = MICROBATCHES if model == "unet" else 1  # batch norm sees one microbatch at a time
    expected_loss = sum(unsplit(reference.part(i, parts), plain).compute_gradients() for i in range(parts)) / parts

    for name, ranks in LAYOUTS:
        for cuts in CUTS[model][len(ranks)]:
            task, _ = precise_task(model)
            expected = dict(zip(Chain(task.pieces).parameters(), plain.parameters(), strict=True))
            pipeline = Pipeline(task, Settings(name, ranks, cuts, MICROBATCHES))
            where = f"{model}, {name}, cut at {cuts}, on rank {rank}"
            for _ in range(2):  # the first step also infers shapes
                pipeline.module.zero_grad()
                loss = pipeline.compute_gradients()
                torch.testing.assert_close(
                    loss, expected_loss if rank == ranks[-1] else None, rtol=0, atol=tolerance, msg=where
                )
                for parameter in pipeline.module.parameters():
                    torch.testing.assert_close(
                        parameter.grad, expected[parameter].grad / parts, rtol=0, atol=tolerance, msg=where
                    )


def compare_every_model(rank, folder):
    torch.set_num_threads(1)
    join_group(folder, rank)
    for model in TOYS:
        compare_schedules(rank, model)
    dist.destroy_process_group()


class PeerTest(unittest.TestCase):
    def test_every_schedule_gives_the_plain_models_gradients(self):
        with tempfile.TemporaryDirectory() as folder:
            ranks = torch.multiprocessing.spawn(compare_every_model, (Path(folder),), RANKS, join=False, daemon=True)
            deadline = time.monotonic() + 120
            while not ranks.join(timeout=1):
                self.assertLess(time.monotonic(), deadline)

    def test_onednn_gives_the_same_gradients_in_the_same_layout(self):
        def gradients(model, linear):
            task = make_task(TOYS[model])
            chain = Chain(task.pieces)
            with linear_layers(linear):
                return torch.autograd.grad(unsplit(task, chain).loss(), list(chain.parameters()))

        for model in TOYS:
            for linear in LINEARS:
                with self.subTest(model=model, linear=linear):
                    torch.testing.assert_close(gradients(model, linear), gradients(model, "blas"), check_stride=True)

    def test_the_padded_loss_is_the_mean_over_the_real_labels(self):
        task = make_task(TOYS["encoder_decoder"])
        logits = Chain(task.pieces)(*task.inputs)
        self.assertGreater(len((task.labels >= 0).sum(1).unique()), 1)
        torch.testing.assert_close(task.loss(logits, task.labels), token_loss(logits, task.labels))


@functools.cache
def plain_losses(model, rounds):
    """What a heat should report. Batch norm sees half of the batch at a time, as it does under DDP."""
    workload = TOYS[model]
    task = make_task(workload)
    plain = Chain(task.pieces)
    parts = [task.part(rank, RANKS) for rank in range(RANKS)] if model == "unet" else [task]
    optimizer = torch.optim.AdamW(plain.parameters(), workload.learning_rate)
    losses = []
    for _ in range(1 + rounds * workload.steps_per_turn):
        loss = torch.stack([part.loss(plain(*part.inputs), part.labels) for part in parts]).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[workload.steps_per_turn :: workload.steps_per_turn]


class HeatTest(unittest.TestCase):
    def assert_trains_like_the_plain_model(self, model, *entries):
        expected = plain_losses(model, 2)
        self.assertLess(expected[1], expected[0] - 0.01)
        for result in run_heat(entries, TOYS[model], 2, PROGRAMS):
            with self.subTest(model=model, entry=result.entry):
                torch.testing.assert_close(result.losses, expected, rtol=0, atol=1e-4)
                self.assertEqual(len(result.peak_bytes), result.entry.ranks)

    def test_the_peers_follow_one_loss_curve(self):
        for model in TOYS:
            settings = {"schedule": "1F1B", "ranks": [0, 1], "cuts": CUTS[model][2][1], "microbatches": RANKS}
            single = [Entry("single")] if model == "gpt2" else []
            self.assert_trains_like_the_plain_model(model, Entry("pipelining", settings), Entry("ddp"), *single)

    def test_pipewright_follows_it_too(self):
        for model in TOYS:
            microbatches = RANKS if model == "unet" else MICROBATCHES
            self.assert_trains_like_the_plain_model(model, Entry("pipewright", {"microbatches": microbatches}))

    def test_so_it_does_with_any_optimisation_turned_off(self):
        for change in CHANGES.values():
            self.assert_trains_like_the_plain_model("gpt2", Entry("pipewright", {"microbatches": 2} | change))

    def test_a_contestant_that_fails_is_reported_with_its_output(self):
        settings = {"schedule": "Sideways", "ranks": [0, 1], "cuts": [4], "microbatches": 4}
        with self.assertRaisesRegex(RaceError, "(?s)exited early.*Unknown schedule name 'Sideways'"):
            run_heat([Entry("pipelining", settings)], TOYS["gpt2"], 1, PROGRAMS)


class PeakTest(unittest.TestCase):
    def test_a_step_has_six_flops_for_each_weight_and_token(self):
        weights = 4 * 8 * 16 * 16 + 16 * 50
        # The first state has no gradient, which saves one product in each layer.
        self.assertEqual(step_flops(TOYS["lstm"]), 8 * (6 * 6 * weights - 4 * 2 * 4 * 16 * 16))


class TuningTest(unittest.TestCase):
    def test_forecasts_match_the_known_bubbles(self):
        # With p ranks, v stages each and m microbatches, a step takes m v + p - 1 times a stage's forward and backward.
        for schedule, stages, expected in [("GPipe", 2, 27), ("1F1B", 2, 27), ("Interleaved1F1B", 4, 51)]:
            with self.subTest(schedule):
                self.assertEqual(simulate(action_orders(schedule, stages, 8), [Cost(1, 1, 1)] * stages), expected)

    def test_work_that_a_split_backward_repeats_slows_only_the_schedules_that_split(self):
        def seconds(schedule, repeated):
            return simulate(action_orders(schedule, 4, 8), [Cost(1, 1, 1, repeated)] * 4)

        self.assertEqual(seconds("Interleaved1F1B", 1), seconds("Interleaved1F1B", 0))
        self.assertGreater(seconds("ZBVZeroBubble", 1), seconds("ZBVZeroBubble", 0))

    def test_every_model_has_a_forecast_for_every_schedule(self):
        for model, workload in TOYS.items():
            with self.subTest(model):
                forecasts = forecast(make_task(workload), [MICROBATCHES])
                self.assertEqual({(item.settings.schedule, item.settings.ranks) for item in forecasts}, set(LAYOUTS))

    def test_climbing_finds_the_valley_and_skips_what_lies_beyond(self):
        asked = set()

        def cost(option):
            asked.add(option)
            return abs(option - 5)

        self.assertEqual(climb(range(10), 3, cost), 5)
        self.assertEqual(asked, {2, 3, 4, 5, 6})
