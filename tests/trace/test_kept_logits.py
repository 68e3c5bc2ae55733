"""Logits that are held but not read stay pending, and are right whenever they are read."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import wholeop
from support import DEVICE, sample

pytestmark = pytest.mark.both_ways

ROWS, WIDTH, CLASSES = 12, 4, 50
LABELS = torch.arange(ROWS).view(2, -1)


def build():
    return nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh(), nn.Linear(WIDTH, CLASSES))


def entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten()), [logits]


def capped_and_shifted(logits, labels):
    capped = (logits / 2).tanh() * 2
    shifted = capped[:, :-1].contiguous()
    return entropy(shifted, labels[:, 1:])[0], [logits, capped, shifted]


def picked(logits, labels):
    all_classes = logits.log_softmax(-1)
    return -all_classes.gather(-1, labels[..., None]).mean(), [all_classes]


def train(model, device, loss_of, reads_first=False, mixed=False):
    model = copy.deepcopy(model).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    kept, counts = [], []
    for x in torch.linspace(-2, 2, 4 * ROWS * 3).sin().view(4, 2, -1, 3):
        wholeop.reset_metrics()
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            loss, held = loss_of(model(x.to(device)), LABELS.to(device))
        if reads_first:
            loss.item()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        kept += [loss, *held]
        counts.append(wholeop.metrics().composites)
    return [x.detach().cpu() for x in (*kept, *model.parameters())], counts


@pytest.mark.parametrize("reads_first", [False, True])
@pytest.mark.parametrize("loss_of", [entropy, capped_and_shifted, picked])
def test_the_loss_is_fused_and_the_logits_are_those_before_the_update(loss_of, reads_first):
    model = build()
    with wholeop.options(strict=True):
        found, counts = train(model, DEVICE, loss_of, reads_first)
    torch.testing.assert_close(found, train(model, "cpu", loss_of)[0])
    for each in counts:
        assert each["linear_cross_entropy"] == 1 + reads_first
        assert each["addmm"] == 1
        assert not each.keys() & {"cross_entropy", "log_softmax"}


def test_under_autocast():
    model = build()
    found, counts = train(model, DEVICE, entropy, mixed=True)
    expected = train(model, "cpu", entropy, mixed=True)[0]
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-6)
    assert counts[-1]["linear_cross_entropy"] == 1


def test_no_sync_computes_them():
    layer, x = nn.Linear(WIDTH, CLASSES).to(DEVICE), sample(2, 6, WIDTH).to(DEVICE)
    loss, (logits,) = entropy(layer(x), LABELS.to(DEVICE))
    loss.backward()
    wholeop.sync()
    wholeop.sync()
    assert wholeop.metrics().composites == {"linear_cross_entropy": 1}
    logits.cpu()
    assert wholeop.metrics().composites["addmm"] == 1


def test_logits_that_another_op_reads_are_computed_once():
    model = build().to(DEVICE)
    logits = model(sample(2, 6, 3).to(DEVICE))
    best = logits.argmax(-1)
    entropy(logits, LABELS.to(DEVICE))[0].backward()
    wholeop.sync()
    assert torch.equal(best.cpu(), logits.cpu().argmax(-1))
    assert wholeop.metrics().composites["addmm"] == 2


def test_the_logits_of_a_refused_batch_are_not_made_up():
    table, head = nn.Embedding(4, WIDTH).to(DEVICE), nn.Linear(WIDTH, CLASSES).to(DEVICE)
    ids = sample(2, 6).to(DEVICE).clamp(7, 8).long()
    loss, (logits,) = entropy(head(table(ids)), LABELS.to(DEVICE))
    with pytest.raises(IndexError):
        loss.backward()
    with pytest.raises(IndexError):
        logits.cpu()
