"""Checkpoints on a disk that really fills."""

import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class FullDiskTest(unittest.TestCase):
    def test_the_last_checkpoint_survives_and_the_run_resumes_when_there_is_room(self):
        disk = Path(self.enterContext(tempfile.TemporaryDirectory()))
        # A checkpoint takes 2.6 MiB, so the second does not fit.
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
        self.addCleanup(subprocess.run, ["umount", disk], check=True)
        command = [ROOT / "build/default/bin/pipewright", "train", "-n=2", "--data", ROOT / "README.md", "--steps=2"]
        command += ["--checkpoint-dir", disk, "--checkpoint-every=1"]

        full = subprocess.run(command, capture_output=True, text=True, timeout=60)
        self.assertEqual(full.returncode, 1)
        self.assertIn("No space left on device. Make room", full.stderr)
        self.assertEqual([path.name for path in disk.iterdir()], ["checkpoint-000001"])

        subprocess.run(["mount", "-o", "remount,size=16m", disk], check=True)
        resumed = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
        self.assertIn("resumed after step 1", resumed.stdout)
