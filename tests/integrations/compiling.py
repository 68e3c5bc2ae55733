"""What the tests of torch.compile share."""

import torch

import wholeop


def compiled(function, **keywords):
    return torch.compile(function, backend="wholeop", **keywords)


def unchanged(function, **_):
    return function


def train(model, loss_of, steps=3):
    """Gives the losses and the last state. `metrics` is left with those of the last step."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(steps):
        wholeop.reset_metrics()
        loss = loss_of()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses), {key: x.cpu() for key, x in model.state_dict().items()}
