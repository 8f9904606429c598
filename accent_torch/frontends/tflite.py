"""Run a TensorFlow Lite convolutional network as a batched torch module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_STEM_VALUES = 40_000  # the stem ends once a picture has become this small


class TFLiteNetwork(nn.Module):
    """Takes (batch, 3, height, width) images, turned upside down, and gives the graph's outputs for the upright ones.

    TensorFlow pads an odd pixel at the bottom and on the right, which would cost a copy in torch. With images and
    kernels turned by half a circle, torch's own padding does the same. It has the operators that the face models use.

    `stem` and `rest` are its two halves. The first has few layers and large pictures, so it suits smaller batches.
    """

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
        steps: dict[int, tuple[Callable[..., Tensor], list[int]]] = {}
        sums = []
        for operator in map(graph.Operators, range(graph.OperatorsLength())):
            name = tflite.opcode2name(model.OperatorCodes(operator.OpcodeIndex()).BuiltinCode())
            inputs, output = operator.InputsAsNumpy().tolist(), operator.Outputs(0)
            if name == "DEQUANTIZE":
                constants[output] = constants[inputs[0]]
            elif name == "ADD":  # of a shortcut, padded with channels or not, and a pointwise convolution
                shortcut, (layer, (branch,)) = inputs[0], steps.pop(inputs[1])
                assert isinstance(layer, _Pointwise)
                if steps[shortcut][0] is _pad_channels:
                    (shortcut,) = steps.pop(shortcut)[1]
                if isinstance(depthwise := steps[branch][0], nn.Conv2d):
                    layer.pass_bias_to(depthwise)
                steps[output] = layer, [branch, shortcut]
                sums.append(output)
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
        self.steps, self.input, self.outputs = steps, graph.Inputs(0), graph.OutputsAsNumpy().tolist()
        self.last_use = {index: output for output, (_, inputs) in steps.items() for index in inputs}
        self.middle = next(index for index in sums if graph.Tensors(index).ShapeAsNumpy().prod() < _STEM_VALUES)
        self.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        return self.rest(self.stem(images))

    def stem(self, images: Tensor) -> Tensor:
        return self._run(self.input, images.contiguous(memory_format=torch.channels_last), [self.middle])[0]

    def rest(self, middle: Tensor) -> list[Tensor]:
        return self._run(self.middle, middle, self.outputs)

    def _run(self, start: int, given: Tensor, wanted: list[int]) -> list[Tensor]:
        values = {start: given}
        for output, (step, inputs) in self.steps.items():
            if inputs[0] in values and inputs[0] not in wanted:
                values[output] = step(*(values.pop(i) if self.last_use[i] == output else values[i] for i in inputs))
        return [values[index] for index in wanted]


class _Pointwise(nn.Module):
    """A convolution of one pixel as one matrix product. Nothing reads a shortcut afterwards, so the sum replaces it."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.flatten(1).T.contiguous())
        self.bias: Tensor | None = nn.Parameter(bias)

    def pass_bias_to(self, previous: nn.Conv2d) -> None:
        """Where the weights can be inverted, the layer before adds the bias, which costs it nothing."""
        assert self.bias is not None and previous.bias is not None
        if len(self.weight) == len(self.bias):
            shift = torch.linalg.solve_ex(self.weight.data.double().T, self.bias.data.double()).result
            if shift.abs().max() < 100:  # a larger one would cost precision
                previous.bias.data += shift
                self.bias = None

    def forward(self, values: Tensor, shortcut: Tensor | None = None) -> Tensor:
        rows = _pixels(values)
        if self.bias is None:
            assert shortcut is not None
            result = _pixels(shortcut).addmm_(rows, self.weight)
        else:
            result = torch.addmm(self.bias, rows, self.weight)
            if shortcut is not None:
                result[:, : shortcut.shape[1]].add_(_pixels(shortcut))
        return result.view(len(values), *values.shape[2:], -1).permute(0, 3, 1, 2)


class _Dense(_Pointwise):
    """A convolution that covers the whole picture."""

    def forward(self, values: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return super().forward(_pixels(values).view(len(values), -1, 1, 1))


def _translate(
    name: str, weights: list[Tensor], options: Any, before: list[int], after: list[int]
) -> Callable[..., Tensor]:
    """One operator in torch. Shapes are TensorFlow's: (1, height, width, channel)."""
    match name:
        case "CONV_2D" if weights[0].shape[1] == options.StrideW() == 1:
            return _Pointwise(*weights)
        case "CONV_2D" if list(weights[0].shape[1:]) == before[1:] and after[1] == 1:
            return _Dense(weights[0].flip(1, 2), weights[1])
        case "CONV_2D":
            return _convolution(weights[0].permute(0, 3, 1, 2), weights[1], options.StrideW(), before, after)
        case "DEPTHWISE_CONV_2D":
            return _convolution(weights[0].permute(3, 0, 1, 2), weights[1], options.StrideW(), before, after)
        case "PRELU":
            layer = nn.PReLU(after[3])
            layer.weight.data = weights[0].flatten()
            return layer
        case "RELU":
            return torch.relu_
        case "MAX_POOL_2D" if before[1] == 2 * after[1]:
            return _max_pool
        case "PAD":
            return _pad_channels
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


def _pixels(values: Tensor) -> Tensor:
    return values.permute(0, 2, 3, 1).flatten(0, 2)


def _max_pool(values: Tensor) -> Tensor:
    """Unlike `max_pool2d`, this does not also work out where each maximum is."""
    rows = values[:, :, ::2].maximum(values[:, :, 1::2])
    return rows[..., ::2].maximum(rows[..., 1::2])


def _pad_channels(values: Tensor) -> Tensor:
    raise NotImplementedError("TensorFlow Lite operator PAD, other than of a shortcut")


def _reshape(values: Tensor, shape: list[int]) -> Tensor:
    return values.flip(2, 3).permute(0, 2, 3, 1).reshape(len(values), *shape)


def _concatenate(*values: Tensor) -> Tensor:
    return torch.cat(values, 1)
