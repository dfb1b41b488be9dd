"""A features extractor for boards and grids, which are too small for SB3's NatureCNN.

Saved models name this module.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from gymnasium import Space
from gymnasium.spaces import Box
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import Tensor, nn

from zoo_bridge.core.errors import IncompatibleError, whole_number


class GridCNN(BaseFeaturesExtractor):
    """Convolutions over a grid with a border of one cell, then a linear layer, each with a ReLU.

    Args:
        observation_space: A Box of `[rows, columns]` or `[rows, columns, channels]`. SB3 moves the
            channels of an image to the front, and that is allowed for.
        features_dim: The width of the linear layer.
        channels: The filters of each convolution.
        kernel_size: Of each filter. With 3, the grid keeps its size.

    Examples:
        >>> import torch
        >>> extractor = GridCNN(Box(0, 1, (6, 7, 2)), features_dim=32)
        >>> extractor(torch.zeros(5, 6, 7, 2)).shape
        torch.Size([5, 32])
    """

    def __init__(
        self,
        observation_space: Space,
        features_dim: int = 128,
        channels: Sequence[int] = (16,),
        kernel_size: int = 3,
    ) -> None:
        super().__init__(
            observation_space, whole_number("features_dim", features_dim, maximum=8192)
        )
        if not isinstance(observation_space, Box) or len(observation_space.shape) not in (2, 3):
            raise IncompatibleError(
                "GridCNN takes a Box of [rows, columns] or [rows, columns, channels], not "
                f"{observation_space}. Use an MLP for these observations."
            )
        shape = (*observation_space.shape, 1)[:3]
        self._channels_first = is_image_space(observation_space)
        self._shape = shape
        rows, columns, depth = (*shape[1:], shape[0]) if self._channels_first else shape
        reach = whole_number("kernel_size", kernel_size, maximum=min(rows, columns) + 2)
        layers: list[nn.Module] = []
        for count in channels:
            filters = whole_number("A count in channels", count, maximum=1024)
            layers += [nn.Conv2d(depth, filters, reach, padding=1), nn.ReLU()]
            rows, columns, depth = rows + 3 - reach, columns + 3 - reach, filters
        if min(rows, columns) < 1:
            raise IncompatibleError(
                f"{len(channels)} convolutions of size {reach} leave nothing of the grid {shape}. "
                "Use fewer, or a smaller kernel_size."
            )
        self.convolutions = nn.Sequential(*layers)
        self.linear = nn.Linear(rows * columns * depth, self.features_dim)

    @staticmethod
    def sizes_in(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
        """The arguments of the extractor whose `state_dict` is among these tensors."""
        names = (f"convolutions.{2 * number}.weight" for number in range(len(tensors)))
        filters = [tensors[name] for name in names if name in tensors]
        return {
            "features_dim": len(tensors["linear.bias"]),
            "channels": [len(one) for one in filters],
            "kernel_size": filters[0].shape[-1] if filters else 3,
        }

    def forward(self, observations: Tensor) -> Tensor:
        grids = observations.reshape(-1, *self._shape)
        grids = grids if self._channels_first else grids.permute(0, 3, 1, 2)
        # Channels last is how XLA keeps them, so this way it moves nothing.
        return self.linear(self.convolutions(grids).permute(0, 2, 3, 1).flatten(1)).relu()
