"""One kernel on your own tensors: a fused RMS norm and int8 linear layer, bound once."""

import torch

from hexinfer.ports import Norm, StepShape, Weight
from hexinfer.wiring import open_runtime

torch.manual_seed(0)
layer = torch.nn.Linear(512, 256).requires_grad_(False)
x, out = torch.empty(8, 512), torch.empty(8, 256)

runtime = open_runtime("cpu")
weight = runtime.linear.pack([Weight(values=layer.weight, bias=layer.bias, quantize=True)])
command = runtime.linear.bind(x, weight, out, norm=Norm(torch.ones(512), eps=1e-6))
program = runtime.device.compile([command])

for rows in (8, 3):
    x.normal_()  # new inputs go into the bound tensor
    program.run(StepShape(tokens=rows))
    expected = layer(torch.nn.functional.rms_norm(x[:rows], [512], eps=1e-6))
    error = (out[:rows] - expected).norm() / expected.norm()
    print(f"{rows} rows: int8 is {error:.1%} off float32")
    assert error < 0.02
