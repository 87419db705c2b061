"""The race is fair only if every contestant does the same work. `make test-bench` runs this."""

import tempfile
import time
import unittest
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing

from bench.race import RANKS
from bench.race.contestant import ROOT, Entry, RaceError
from bench.race.forecast import Cost, action_orders, simulate
from bench.race.heat import run_heat
from bench.race.pipeline import LAYOUTS, Pipeline, Settings
from bench.race.task import Chain, make_task
from bench.race.tuning import climb
from bench.race.worker import Unsplit, join_group
from bench.race.workload import Workload

PROGRAMS = ROOT / "build/default/bin"
TOY = Workload(
    model="gpt2",
    batch=8,
    steps_per_turn=2,
    options={"vocabulary": 50, "sequence": 6, "width": 16, "layers": 3, "heads": 2, "dropout": 0.0},
    learning_rate=1e-2,
)
# By number of stages. Of the toy's 9 pieces, 1 follows the embeddings, 4 is the middle of a layer and 8 is the head.
CUTS = {2: [(1,), (4,), (8,)], 4: [(1, 4, 8), (2, 5, 7)], 6: [(1, 2, 4, 6, 8)]}


def toy_task_in_double():
    task = make_task(TOY)
    Chain(task.pieces).double()
    return task


def compare_every_schedule(rank, folder):
    torch.set_num_threads(1)
    join_group(folder, rank)
    reference = toy_task_in_double()
    plain = Chain(reference.pieces)
    expected_loss = Unsplit(reference, plain).compute_gradients()

    for settings in (Settings(name, ranks, cuts, 4) for name, ranks in LAYOUTS for cuts in CUTS[len(ranks)]):
        task = toy_task_in_double()
        expected = dict(zip(Chain(task.pieces).parameters(), plain.parameters(), strict=True))
        pipeline = Pipeline(task, settings)
        for _ in range(2):  # the first step also infers shapes
            pipeline.module.zero_grad()
            loss = pipeline.compute_gradients()
            torch.testing.assert_close(loss, expected_loss if rank == settings.ranks[-1] else None)
            for parameter in pipeline.module.parameters():
                torch.testing.assert_close(
                    parameter.grad, expected[parameter].grad, rtol=0, atol=1e-12, msg=f"{settings} on rank {rank}"
                )
    dist.destroy_process_group()


class PeerTest(unittest.TestCase):
    def test_every_schedule_gives_the_plain_models_gradients(self):
        with tempfile.TemporaryDirectory() as folder:
            ranks = torch.multiprocessing.spawn(compare_every_schedule, (Path(folder),), RANKS, join=False, daemon=True)
            deadline = time.monotonic() + 120
            while not ranks.join(timeout=1):
                self.assertLess(time.monotonic(), deadline)


class HeatTest(unittest.TestCase):
    def assert_trains_like_one_process(self, *entries):
        single, *others = run_heat([Entry("single"), *entries], TOY, 2, PROGRAMS)
        self.assertLess(single.losses[1], single.losses[0] - 0.05)
        for result in others:
            with self.subTest(result.entry):
                torch.testing.assert_close(result.losses, single.losses, rtol=0, atol=1e-4)
                self.assertEqual(len(result.peak_bytes), RANKS)

    def test_the_peers_follow_one_loss_curve(self):
        settings = {"schedule": "1F1B", "ranks": [0, 1], "cuts": [4], "microbatches": 4}
        self.assert_trains_like_one_process(Entry("pipelining", settings), Entry("ddp"))

    def test_pipewright_follows_it_too(self):
        self.assert_trains_like_one_process(Entry("pipewright", {"microbatches": 4}))

    def test_a_contestant_that_fails_is_reported_with_its_output(self):
        settings = {"schedule": "Sideways", "ranks": [0, 1], "cuts": [4], "microbatches": 4}
        with self.assertRaisesRegex(RaceError, "(?s)exited early.*Unknown schedule name 'Sideways'"):
            run_heat([Entry("pipelining", settings)], TOY, 1, PROGRAMS)


class TuningTest(unittest.TestCase):
    def test_forecasts_match_the_known_bubbles(self):
        # With p ranks, v stages each and m microbatches, a step takes m v + p - 1 times a stage's forward and backward.
        for schedule, stages, expected in [("GPipe", 2, 27), ("1F1B", 2, 27), ("Interleaved1F1B", 4, 51)]:
            with self.subTest(schedule):
                self.assertEqual(simulate(action_orders(schedule, stages, 8), [Cost(1, 1, 1)] * stages), expected)

    def test_climbing_finds_the_valley_and_skips_what_lies_beyond(self):
        asked = set()

        def cost(option):
            asked.add(option)
            return abs(option - 5)

        self.assertEqual(climb(range(10), 3, cost), 5)
        self.assertEqual(asked, {2, 3, 4, 5, 6})
