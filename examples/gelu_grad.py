"""A script written for torch_xla. Run it with: wholeop run --dump programs examples/gelu_grad.py"""

import torch
import torch_xla.core.xla_model as xm
from torch import nn

device = xm.xla_device()
x = torch.tensor([2.0], requires_grad=True, device=device)
y = nn.GELU(approximate="none")(x**2)
y.backward()
print(x.grad)
