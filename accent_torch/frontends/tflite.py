"""Run a TensorFlow Lite convolutional network as a batched torch module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class TFLiteNetwork(nn.Module):
    """Takes (batch, 3, height, width) and gives the graph's outputs. It has the operators that the face models use."""

    def __init__(self, content: bytes) -> None:
        import tflite

        super().__init__()
        model = tflite.Model.GetRootAs(content)
        graph = model.Subgraphs(0)
        constants: dict[int, Tensor] = {}
        for index in range(graph.TensorsLength()):
            tensor = graph.Tensors(index)
            if (buffer := model.Buffers(tensor.Buffer())).DataLength():
                dtype = {0: np.float32, 1: np.float16, 2: np.int32}[tensor.Type()]
                values = buffer.DataAsNumpy().view(dtype).reshape(tensor.ShapeAsNumpy())
                constants[index] = torch.from_numpy(values.astype(np.float32))

        self.layers = nn.ModuleList()
        self.steps: list[tuple[Callable[..., Tensor], list[int], int]] = []
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            name = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
            inputs, output = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
            if name == "DEQUANTIZE":
                constants[output] = constants[inputs[0]]
                continue
            shapes = [graph.Tensors(index).ShapeAsNumpy().tolist() for index in (inputs[0], output)]
            weights = [constants[index] for index in inputs if index in constants]
            options = tflite.Conv2DOptions()  # the depthwise options also start with padding and strides
            if table := operator.BuiltinOptions():
                options.Init(table.Bytes, table.Pos)
            step = _translate(name, weights, options, *shapes)
            if isinstance(step, nn.Module):
                self.layers.append(step)
            self.steps.append((step, [index for index in inputs if index not in constants], output))
        self.input, self.outputs = graph.Inputs(0), graph.OutputsAsNumpy().tolist()
        self.last_use = {index: position for position, (_, inputs, _) in enumerate(self.steps) for index in inputs}
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        values = {self.input: images.contiguous(memory_format=torch.channels_last)}
        for position, (step, inputs, output) in enumerate(self.steps):
            values[output] = step(*(values.pop(i) if self.last_use[i] == position else values[i] for i in inputs))
        return [values[index] for index in self.outputs]


def _translate(
    name: str, weights: list[Tensor], options: Any, before: list[int], after: list[int]
) -> Callable[..., Tensor]:
    """One operator in torch. Shapes are TensorFlow's: (1, height, width, channel)."""
    match name:
        case "CONV_2D":
            return _convolution(weights[0].permute(0, 3, 1, 2), weights[1], options.StrideW(), before, after)
        case "DEPTHWISE_CONV_2D":
            return _convolution(weights[0].permute(3, 0, 1, 2), weights[1], options.StrideW(), before, after)
        case "PRELU":
            layer = nn.PReLU(after[3])
            layer.weight.data = weights[0].flatten()
            return layer
        case "RELU":
            return F.relu
        case "ADD":
            return torch.add
        case "MAX_POOL_2D":
            return partial(F.max_pool2d, kernel_size=before[1] // after[1])
        case "PAD":
            return partial(F.pad, pad=(0, 0, 0, 0, 0, after[3] - before[3]))
        case "RESHAPE":
            return partial(_reshape, shape=after[1:])
        case "CONCATENATION":
            return _concatenate
    raise NotImplementedError(f"TensorFlow Lite operator {name}")


def _convolution(weight: Tensor, bias: Tensor, stride: int, before: list[int], after: list[int]) -> nn.Module:
    size = weight.shape[2]
    padding = max((after[1] - 1) * stride + size - before[1], 0)
    layer = nn.Conv2d(
        before[3], after[3], size, stride, padding // 2, groups=before[3] // weight.shape[1], device="meta"
    )
    layer.weight = nn.Parameter(weight.contiguous(memory_format=torch.channels_last))
    layer.bias = nn.Parameter(bias)
    # TensorFlow puts the odd pixel of padding at the bottom and on the right.
    return nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), layer) if padding % 2 else layer


def _reshape(values: Tensor, shape: list[int]) -> Tensor:
    return values.permute(0, 2, 3, 1).reshape(len(values), *shape)


def _concatenate(*values: Tensor) -> Tensor:
    return torch.cat(values, 1)
