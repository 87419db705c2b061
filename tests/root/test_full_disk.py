"""Checkpoints on a disk that really fills."""

import pytest

from tests.jobs import PIPEWRIGHT, ROOT, run, succeed


@pytest.fixture
def disk(tmp_path):
    # A checkpoint takes 2.6 MiB, so the second does not fit.
    succeed("mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path)
    yield tmp_path
    succeed("umount", tmp_path)


def test_the_last_checkpoint_survives_and_the_run_resumes_when_there_is_room(disk):
    command = (
        PIPEWRIGHT,
        "train",
        "-n=2",
        "--data",
        ROOT / "README.md",
        "--steps=2",
        "--checkpoint-dir",
        disk,
        "--checkpoint-every=1",
    )
    assert "No space left on device. Make room" in run(*command).last_words
    assert [path.name for path in disk.iterdir()] == ["checkpoint-000001"]
    succeed("mount", "-o", "remount,size=16m", disk)
    assert "resumed after step 1" in succeed(*command).out
