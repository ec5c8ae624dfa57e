"""`graphs.network` in torch."""

from dataclasses import replace

import torch

from tests.support import graphs
from tests.support.architectures import scripted
from tripod_backends import TorchSource


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, value in graphs.network_weights().items():
            self.register_parameter(name, torch.nn.Parameter(torch.from_numpy(value)))

    def forward(self, x):
        first = torch.conv2d(x, self.w1, padding=1).relu()
        return (first + torch.conv2d(first, self.w2, padding=1)).relu().mean((2, 3)) @ self.w3.T


def model(folder, kind="torchscript", module=None, **changes):
    module = (module or Network()).eval()
    if kind == "torchscript":
        path = scripted(module, folder / "network.pt", 32)
    else:
        path = folder / "network.pt2"
        exported = torch.export.export(
            module, (torch.zeros(2, 3, 32, 32),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]
        )
        torch.export.save(exported, path)
    return replace(graphs.network_model(folder, **changes), onnx_path=None, torch=TorchSource(format=kind, path=path))
