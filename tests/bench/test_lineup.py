"""Who races on a workload, with which settings, and what the table says of them. `make test-bench` runs this."""

import contextlib
import dataclasses
import io
import tempfile
import unittest
from pathlib import Path
from unittest import mock

from toys import PROGRAMS, TOYS, TRANSFORMERS_TOYS

from bench.race import report
from bench.race.contestant import Entry
from bench.race.heat import Result
from bench.race.lineup import line_up
from bench.race.tuning import Tuner

LLAMA = TRANSFORMERS_TOYS["llama"]


def names(workload, named=None):
    return [entry.contestant for entry in line_up(workload, named, None, None)]


class LineupTest(unittest.TestCase):
    def test_the_defaults_depend_on_the_workload(self):
        self.assertEqual(names(TOYS["gpt2"]), ["pipewright", "pipelining", "ddp", "single"])
        self.assertEqual(names(LLAMA), ["pipewright", "ddp", "single", "compiled"])
        self.assertEqual(names(TRANSFORMERS_TOYS["bert"]), ["pipewright", "ddp", "single", "compiled", "by_hand"])

    def test_a_contestant_that_does_not_apply_is_left_out(self):
        self.assertEqual(names(TOYS["lstm"], ["python", "by_hand", "compiled"]), ["compiled"])
        self.assertEqual(names(LLAMA, ["pipelining", "by_hand"]), [])


def scripted_heat(entries, workload, rounds, programs):
    """Replicas, two microbatches and oneDNN for the forward each halve a step."""
    gains = {"ddp": "true", "microbatches": 2, "linear": "onednn_forward"}
    return [Result(entry, [], seconds=[0.5 ** len(entry.settings.items() & gains.items())]) for entry in entries]


class TunerTest(unittest.TestCase):
    def tuned(self, entry, workload=LLAMA, heat=scripted_heat):
        with (
            tempfile.TemporaryDirectory() as cache,
            mock.patch("bench.race.tuning.run_heat", heat),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            return Tuner(PROGRAMS, Path(cache), {}).tune(entry, workload, afresh=False).settings

    def test_replicas_are_tried_on_a_transformers_model_unless_the_config_decides(self):
        self.assertEqual(self.tuned(Entry("pipewright")), {"ddp": "true", "microbatches": 2})
        self.assertEqual(self.tuned(Entry("pipewright", {"partitions": "2"})), {"partitions": "2", "microbatches": 2})
        self.assertEqual(self.tuned(Entry("pipewright"), TOYS["gpt2"]), {"microbatches": 2})

    def test_the_peers_get_their_faster_matrix_library(self):
        for contestant in ("ddp", "single", "compiled", "by_hand"):
            self.assertEqual(self.tuned(Entry(contestant)), {"linear": "onednn_forward"})

    def test_nothing_is_tried_where_nothing_is_open(self):
        for entry in line_up(LLAMA, None, [{"microbatches": "2"}], "blas"):
            self.assertEqual(self.tuned(entry, heat=None), entry.settings)
        self.assertEqual(self.tuned(Entry("single"), dataclasses.replace(LLAMA, device="gpu"), heat=None), {})


class TableTest(unittest.TestCase):
    def test_it_has_the_first_step_and_both_shares(self):
        result = Result(Entry("single"), [], first_step_seconds=7, seconds=[2], losses=[1])
        race = report.Race(LLAMA, flops=100, peak_flops_per_second=200, matmul_flops_per_second=100, results=[result])
        header, _, row = (
            [cell.strip() for cell in line.split("|")] for line in report.to_table({"": race}).splitlines()
        )
        cells = dict(zip(header, row, strict=True))
        self.assertEqual([cells["first step s"], cells["of matmul rate"], cells["of FMA peak"]], ["7.0", "50%", "25%"])
