"""Run a TensorFlow Lite convolutional network as a batched torch module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from accent_torch.ops.products import pointwise

_STEM_VALUES = 40_000  # the stem ends once a picture has become this small
_EXACT_SIDE = 3


class TFLiteNetwork(nn.Module):
    """Takes (batch, 3, height, width) images, turned upside down, and gives the graph's outputs for the upright ones.

    TensorFlow pads an odd pixel at the bottom and on the right, which would cost a copy in torch. With images and
    kernels turned by half a circle, torch's own padding does the same. It has the operators that the face models use.

    `stem` and `rest` are its two halves. The first has few layers and large pictures, so it suits smaller batches.
    The stem runs in `dtype`, and so does the rest until its pictures are tiny. A coordinate in 16 bits would jitter.
    """

    def __init__(self, content: bytes, dtype: torch.dtype = torch.float32) -> None:
        import tflite

        super().__init__()
        model = tflite.Model.GetRootAs(content)
        graph = model.Subgraphs(0)
        constants: dict[int, Tensor] = {}
        for index in range(graph.TensorsLength()):
            tensor = graph.Tensors(index)
            if (buffer := model.Buffers(tensor.Buffer())).DataLength():
                stored = {0: np.float32, 1: np.float16, 2: np.int32}[tensor.Type()]
                values = buffer.DataAsNumpy().view(stored).reshape(tensor.ShapeAsNumpy())
                constants[index] = torch.from_numpy(values.astype(np.float32))

        self.layers = nn.ModuleList()
        steps: dict[int, tuple[Callable[..., Tensor], list[int]]] = {}
        sums: list[int] = []
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            name = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
            inputs, output = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
            if name == "DEQUANTIZE":
                constants[output] = constants[inputs[0]]
            else:
                shapes = [graph.Tensors(index).ShapeAsNumpy().tolist() for index in (inputs[0], output)]
                weights = [constants[index] for index in inputs if index in constants]
                options = tflite.Conv2DOptions()  # the depthwise options also start with padding and strides
                if table := operator.BuiltinOptions():
                    options.Init(table.Bytes, table.Pos)
                step = _translate(name, weights, options, *shapes)
                if isinstance(step, nn.Module):
                    self.layers.append(step)
                steps[output] = step, [index for index in inputs if index not in constants]
                sums += [output] * (name == "ADD")
        self.steps, self.input, self.outputs = steps, graph.Inputs(0), graph.OutputsAsNumpy().tolist()
        self.last_use = {index: output for output, (_, inputs) in steps.items() for index in inputs}
        self.middle = next(index for index in sums if graph.Tensors(index).ShapeAsNumpy().prod() < _STEM_VALUES)
        self.dtype, self.types = dtype, {}
        for output, (step, _) in steps.items():
            shape = graph.Tensors(output).ShapeAsNumpy()
            exact = len(shape) < 4 or shape[1] <= _EXACT_SIDE
            self.types[output] = torch.float32 if exact else dtype
            if isinstance(step, nn.Module):
                step.to(self.types[output])
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.rest(self.stem(images))

    def stem(self, images: Tensor) -> Tensor:
        return self._run(
            self.input, images.to(self.dtype).contiguous(memory_format=torch.channels_last), [self.middle]
        )[0]

    def rest(self, middle: Tensor) -> list[Tensor]:
        return self._run(self.middle, middle, self.outputs)

    def _run(self, start: int, given: Tensor, wanted: list[int]) -> list[Tensor]:
        values = {start: given}
        for output, (step, inputs) in self.steps.items():
            if inputs[0] in values and inputs[0] not in wanted:
                used = (values.pop(i) if self.last_use[i] == output else values[i] for i in inputs)
                values[output] = step(*(value.to(self.types[output]) for value in used))
        return [values[index] for index in wanted]


class _Pointwise(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, values: Tensor) -> Tensor:
        return pointwise(values, self.weight[..., None, None], self.bias)


class _Dense(_Pointwise):
    """A convolution that covers the whole picture."""

    def forward(self, values: Tensor) -> Tensor:
        return F.linear(values.permute(0, 2, 3, 1).flatten(1), self.weight, self.bias)[..., None, None]


class _PReLU(nn.Module):
    """On whole rows of the picture, since a pixel's few channels do not fill a vector register."""

    def __init__(self, slopes: Tensor, width: int) -> None:
        super().__init__()
        self.slopes = nn.Parameter(slopes.repeat(width))

    def forward(self, values: Tensor) -> Tensor:
        pixels = values.permute(0, 2, 3, 1)
        return F.prelu(pixels.reshape(-1, len(self.slopes)), self.slopes).view(pixels.shape).permute(0, 3, 1, 2)


def _translate(
    name: str, weights: list[Tensor], options: Any, before: list[int], after: list[int]
) -> Callable[..., Tensor]:
    """One operator in torch. Shapes are TensorFlow's: (1, height, width, channel)."""
    match name:
        case "CONV_2D" if weights[0].shape[1] == options.StrideW() == 1:
            return _Pointwise(weights[0].flatten(1), weights[1])
        case "CONV_2D" if list(weights[0].shape[1:]) == before[1:] and after[1] == 1:
            return _Dense(weights[0].flip(1, 2).flatten(1), weights[1])
        case "CONV_2D":
            return _convolution(weights[0].permute(0, 3, 1, 2), weights[1], options.StrideW(), before, after)
        case "DEPTHWISE_CONV_2D":
            return _convolution(weights[0].permute(3, 0, 1, 2), weights[1], options.StrideW(), before, after)
        case "PRELU":
            return _PReLU(weights[0].flatten(), after[2])
        case "RELU":
            return torch.relu_
        case "MAX_POOL_2D" if before[1] == 2 * after[1]:
            return _max_pool
        case "PAD":
            return partial(F.pad, pad=(0, 0, 0, 0, 0, after[3] - before[3]))
        case "ADD":
            return lambda shortcut, branch: branch.add_(shortcut)
        case "RESHAPE":
            return partial(_reshape, shape=after[1:])
        case "CONCATENATION":
            return _concatenate
    raise NotImplementedError(f"TensorFlow Lite operator {name}")


def _convolution(weight: Tensor, bias: Tensor, stride: int, before: list[int], after: list[int]) -> nn.Module:
    size = weight.shape[2]
    padding = max((after[1] - 1) * stride + size - before[1], 0)
    groups = before[3] // weight.shape[1]
    layer = nn.Conv2d(before[3], after[3], size, stride, (padding + 1) // 2, groups=groups, device="meta")
    layer.weight = nn.Parameter(weight.flip(2, 3).contiguous(memory_format=torch.channels_last))
    layer.bias = nn.Parameter(bias)
    return layer


def _max_pool(values: Tensor) -> Tensor:
    """Unlike `max_pool2d`, this does not also work out where each maximum is."""
    rows = values[:, :, ::2].maximum(values[:, :, 1::2])
    return rows[..., ::2].maximum(rows[..., 1::2])


def _reshape(values: Tensor, shape: list[int]) -> Tensor:
    return values.flip(2, 3).permute(0, 2, 3, 1).reshape(len(values), *shape)


def _concatenate(*values: Tensor) -> Tensor:
    return torch.cat(values, 1)
