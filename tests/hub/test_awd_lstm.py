"""fastai's AWD_LSTM carries its hidden state from step to step in an attribute."""

import pytest
import torch
from fastai.text.models import AWD_LSTM, awd_lstm_lm_config, get_language_model

import pipewright as pw

VOCABULARY, ROWS, LENGTH, STEPS = 10, 6, 7, 200


def build(dropout):
    torch.manual_seed(0)
    config = awd_lstm_lm_config | {"emb_sz": 16, "n_hid": 24}
    return get_language_model(AWD_LSTM, VOCABULARY, config, drop_mult=dropout).train()


def batch_of(step):
    stream = (torch.arange(LENGTH + 1) + step * LENGTH + 3 * torch.arange(ROWS)[:, None]) % (VOCABULARY - 2) + 2
    return stream[:, :-1], stream[:, 1:]


def loss_of(net, batch):
    """fastai adds these two penalties on the last layer's activations."""
    logits, raw, dropped = net(batch[0])
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[1].flatten())
    return loss + 2 * dropped.pow(2).mean() + (raw[:, 1:] - raw[:, :-1]).pow(2).mean()


def on_two_replicas(dropout):
    net = build(dropout)
    optimizer = torch.optim.Adam(net.parameters(), 1e-2, eps=1e-4)
    model = pw.DistributedModel(pw.World.join(), net, ddp=True)
    losses = []
    for step in range(STEPS):
        rows = pw.slice_batch(batch_of(step), model.replica_slice())
        losses.append(model.train_step(rows, lambda part: loss_of(net, part)).loss)
        gradients = model.gather_gradients()
        model.update(optimizer)
    return losses, gradients, [one.tolist() for layer in net[0].hidden for one in layer]


def in_one_process(dropout):
    net, losses = build(dropout), []
    optimizer = torch.optim.Adam(net.parameters(), 1e-2, eps=1e-4)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_of(net, batch_of(step))
        loss.backward()
        losses.append(loss.item())
        optimizer.step()
    return net, losses


def test_without_dropout_it_is_one_process():
    net, losses = in_one_process(0)
    results = pw.launch(lambda: on_two_replicas(0), 2)
    print(f"\nloss {losses[0]:.4f} to {losses[-1]:.4f}; ours ends at {results[0][0][-1]:.4f}")
    assert results[0][0] == pytest.approx(losses, rel=1e-4)
    for name, parameter in net.named_parameters():
        torch.testing.assert_close(results[0][1][name], parameter.grad, atol=1e-4, rtol=1e-3)
    for i, expected in enumerate(one for layer in net[0].hidden for one in layer):
        joined = torch.cat([torch.tensor(hidden[i]) for *_, hidden in results], 1)
        torch.testing.assert_close(joined, expected.as_subclass(torch.Tensor), atol=1e-3, rtol=1e-3)


def test_with_all_its_dropouts_it_learns_as_fast():
    expected, losses = in_one_process(0.3)[1], pw.launch(lambda: on_two_replicas(0.3), 2)[0][0]
    ends = [sum(each[-10:]) / 10 for each in (losses, expected)]
    print(f"\nwith dropout, from {losses[0]:.4f} to {ends[0]:.4f}; one process ends at {ends[1]:.4f}")
    assert ends[0] < 0.8 * losses[0]
    assert ends[0] == pytest.approx(ends[1], rel=0.2)
