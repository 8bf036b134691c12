"""The shapes of ResNet-50's parameters: a real model's mix of a few large and many tiny tensors."""

from collections.abc import Iterator

Shape = tuple[int, ...]

# The width and the number of blocks of each stage.
_STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))
_EXPANSION = 4
_CLASSES = 1000


def _convolution(inputs: int, outputs: int, kernel: int) -> list[Shape]:
    """Its weights, and the scale and shift of the batch normalization that follows it."""
    return [(outputs, inputs, kernel, kernel), (outputs,), (outputs,)]


def _bottleneck(inputs: int, width: int) -> Iterator[Shape]:
    outputs = width * _EXPANSION
    yield from _convolution(inputs, width, 1)
    yield from _convolution(width, width, 3)
    yield from _convolution(width, outputs, 1)
    if inputs != outputs:
        # The shortcut needs a projection where the number of channels changes.
        yield from _convolution(inputs, outputs, 1)


def resnet50_shapes() -> tuple[Shape, ...]:
    channels = 64
    shapes = _convolution(3, channels, 7)
    for width, blocks in _STAGES:
        for _ in range(blocks):
            shapes += _bottleneck(channels, width)
            channels = width * _EXPANSION
    return (*shapes, (_CLASSES, channels), (_CLASSES,))
