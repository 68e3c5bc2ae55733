"""Trains through a composite whose kernels are in CUDA. Run ``make`` in this folder first."""

from pathlib import Path

import torch

import wholeop

LIBRARY = Path(__file__).with_name("libsoftcap.so")


@wholeop.composite("acme.softcap", version=1)
def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
    return cap * torch.tanh(x / cap)


def accepts(signature: wholeop.Signature) -> bool | str:
    if signature.operands[0].dtype != torch.float32:
        return "it takes only float32"
    return isinstance(signature.attributes["cap"], float) or "cap must be a float"


for name, symbol in {"acme.softcap": "Softcap", "acme.softcap_backward": "SoftcapBackward"}.items():
    wholeop.register_kernel(name, symbol, library=LIBRARY, platform="cuda", accepts=accepts)

torch.manual_seed(0)
model = torch.nn.Linear(16, 4).to("wholeop")
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
inputs = torch.randn(32, 16).to("wholeop")
for _ in range(5):
    loss = (softcap(model(inputs), cap=3.0) - 1).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.4f}")
metrics = wholeop.metrics()
print("kernels:", dict(metrics.kernels))
print("declined:", metrics.declined.get("acme.softcap"))
