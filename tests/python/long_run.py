"""A user's long run, which resumes, saves and heeds a stop signal."""

import itertools
import os
import resource
import signal
import sys
import warnings

import torch
from torch.utils.data import DataLoader

import pipewright as pw


class Run:
    def __init__(self, folder, width=8):
        self.folder, self.width = folder, width
        self.world = pw.World.join()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(4)))
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.01, momentum=0.9)
        self.model = pw.DistributedModel(self.world, self.net, microbatches=2, stop_on_signal=True)
        with warnings.catch_warnings(action="error"):
            resumed = self.model.resume(folder, self.optimizer)
        self.done = int(resumed.user_data[0]) if resumed else 0
        self.say(f"pid {os.getpid()} resumed {self.done}", everywhere=True)

    def say(self, text, everywhere=False):
        if everywhere or self.world.rank() == 0:
            os.write(1, f"{text}\n".encode())

    def step(self, batch=None):
        batch = torch.full((4, self.width), 1.0 + self.done).sin() if batch is None else batch
        result = self.model.train_step(batch, lambda x: (self.net(x) - x).square().mean())
        self.model.update(self.optimizer)
        self.done += 1
        return result

    def save(self, **options):
        self.model.save_checkpoint(self.folder, self.optimizer, user_data=str(self.done), **options)


def until_stopped(folder, start_method="fork"):
    run = Run(folder)
    loader = DataLoader(torch.ones(10**6, 8), 4, num_workers=1, multiprocessing_context=start_method)
    batches = iter(loader)
    while not run.step(next(batches)).stop_requested:
        if run.done == 3:
            run.say("training")
    # The loader must still work, since a signal can come at any moment of a step.
    for batch in itertools.islice(batches, 10):
        run.step(batch)
    run.save()
    run.say(f"saved {run.done}")


def saving_in_the_background(folder, last=10**9):
    run = Run(folder, 256)
    while run.done < last:
        loss = run.step().loss
        run.say(f"step {run.done} loss {loss!r}")
        run.save(keep=1, background=True)
    run.model.wait_for_checkpoint()


def leaving_at_once(folder, how):
    global kept_alive
    kept_alive = run = Run(folder, 1024)
    run.step()
    if how == "full":
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    run.save(background=True)
    if how == "raise":
        raise LookupError("the logger is out of ink")


def launching(folder):
    pw.launch(lambda: until_stopped(folder), 2, grace_seconds=60)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
