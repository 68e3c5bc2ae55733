"""Stock layers in strict mode."""

import copy

import pytest
from torch import nn

from support import assert_parity, sample


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_transformer_encoder_layer(activation):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, activation=activation, batch_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(5)
    assert_parity(lambda x: copy.deepcopy(layer).to(x.device)(x, mask.to(x)), sample(3, 5, 8))
