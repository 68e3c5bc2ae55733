"""torch.Generator("wholeop")."""

import pickle

import pytest
import torch

import wholeop
from support import DEVICE


def draw(generator=None):
    with wholeop.options(strict=True):
        return torch.randn(16, device=DEVICE, generator=generator).tolist()


def test_a_generator_has_a_stream_of_its_own():
    generator = torch.Generator(DEVICE).manual_seed(5)
    before = torch.wholeop.get_rng_state()
    first, second = draw(generator), draw(generator)
    assert first != second
    assert torch.equal(torch.wholeop.get_rng_state(), before)
    torch.manual_seed(5)
    assert [draw(), draw()] == [first, second]


def test_its_state_is_restored_and_pickled():
    generator = torch.Generator(DEVICE)
    draw(generator)
    state, twin = generator.get_state(), pickle.loads(pickle.dumps(generator))
    expected = draw(generator)
    assert draw(generator.set_state(state)) == expected == draw(twin)
    with pytest.raises(RuntimeError, match="16 bytes"):
        generator.set_state(state[:5])


def test_a_cpu_generator_gives_the_cpu_s_numbers_through_a_fallback():
    expected = torch.rand(4, generator=torch.Generator().manual_seed(3))
    found = torch.empty(4, device=DEVICE).uniform_(generator=torch.Generator().manual_seed(3))
    assert torch.equal(found.cpu(), expected)
    assert wholeop.metrics().fallbacks == {"uniform_": 1}
