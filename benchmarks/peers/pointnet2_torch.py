"""PointNet++ MSG for part segmentation in PyTorch, the usual way.

A Python loop samples the centres, a sort finds each ball's members and the three neighbours, distances come from a
matrix product, and the groups pass through 1x1 convolutions. Points are `[batch, points, channels]` between stages.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    distances = -2 * a @ b.transpose(1, 2)
    distances += (a**2).sum(-1)[:, :, None]
    distances += (b**2).sum(-1)[:, None, :]
    return distances


def take(values: Tensor, indices: Tensor) -> Tensor:
    shapes = torch.arange(len(values)).view(-1, *[1] * (indices.ndim - 1))
    return values[shapes, indices]


def farthest_points(xyz: Tensor, count: int, first: Tensor) -> Tensor:
    chosen = torch.zeros(len(xyz), count, dtype=torch.long)
    nearest = torch.full(xyz.shape[:2], torch.inf, dtype=xyz.dtype)
    shapes = torch.arange(len(xyz))
    farthest = first
    for i in range(count):
        chosen[:, i] = farthest
        nearest = torch.minimum(nearest, ((xyz - xyz[shapes, farthest][:, None]) ** 2).sum(-1))
        farthest = nearest.argmax(-1)
    return chosen


def ball_query(xyz: Tensor, centres: Tensor, radius: float, size: int) -> Tensor:
    points = xyz.shape[1]
    members = torch.arange(points).repeat(*centres.shape[:2], 1)
    members[squared_distances(centres, xyz) > radius**2] = points
    members = members.sort(-1).values[..., :size]
    return torch.where(members == points, members[..., :1], members)


def mlp(channels: int, widths: Sequence[int], conv: type[nn.Module], norm: type[nn.Module]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in widths:
        layers += [conv(channels, width, 1), norm(width), nn.ReLU(inplace=True)]
        channels = width
    return nn.Sequential(*layers)


class SetAbstraction(nn.Module):
    def __init__(self, channels: int, centres: int, scales: Sequence[tuple[float, int, Sequence[int]]]) -> None:
        super().__init__()
        self.centres = centres
        self.scales = scales
        self.branches = nn.ModuleList(mlp(channels + 3, widths, nn.Conv2d, nn.BatchNorm2d) for *_, widths in scales)

    def forward(self, xyz: Tensor, features: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        centres = take(xyz, farthest_points(xyz, self.centres, first))
        pooled = []
        for (radius, size, _), branch in zip(self.scales, self.branches, strict=True):
            members = ball_query(xyz, centres, radius, size)
            groups = torch.cat([take(features, members), take(xyz, members) - centres[:, :, None]], -1)
            pooled.append(branch(groups.permute(0, 3, 2, 1)).max(2).values)
        return centres, torch.cat(pooled, 1).transpose(1, 2)


class Propagation(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.mlp = mlp(channels, widths, nn.Conv1d, nn.BatchNorm1d)

    def forward(self, xyz: Tensor, skip: Tensor, coarse_xyz: Tensor | None, coarse: Tensor) -> Tensor:
        if coarse_xyz is None:
            spread = coarse.expand(-1, xyz.shape[1], -1)
        else:
            distances, neighbours = squared_distances(xyz, coarse_xyz).sort(-1)
            weights = 1 / (distances[..., :3] + 1e-8)
            weights = weights / weights.sum(-1, keepdim=True)
            spread = (take(coarse, neighbours[..., :3]) * weights[..., None]).sum(2)
        return self.mlp(torch.cat([skip, spread], -1).transpose(1, 2)).transpose(1, 2)


class PointNet2Msg(nn.Module):
    def __init__(self, channels: int, categories: int, parts: int) -> None:
        super().__init__()
        self.categories = categories
        self.sa1 = SetAbstraction(
            channels, 512, [(0.1, 32, [32, 32, 64]), (0.2, 64, [64, 64, 128]), (0.4, 128, [64, 96, 128])]
        )
        self.sa2 = SetAbstraction(320, 128, [(0.4, 64, [128, 128, 256]), (0.8, 128, [128, 196, 256])])
        self.sa3 = mlp(515, [256, 512, 1024], nn.Conv1d, nn.BatchNorm1d)
        self.fp3 = Propagation(1536, [256, 256])
        self.fp2 = Propagation(576, [256, 128])
        self.fp1 = Propagation(131 + categories + channels, [128, 128])
        self.head = mlp(128, [128], nn.Conv1d, nn.BatchNorm1d)
        self.dropout = nn.Dropout(0.5)
        self.classifier = nn.Conv1d(128, parts, 1)

    def forward(self, points: Tensor, category: Tensor, first1: Tensor, first2: Tensor) -> Tensor:
        """Log-probabilities, `[batch, points, parts]`. `first1` and `first2` start the two samplings."""
        xyz = points[..., :3]
        xyz1, features1 = self.sa1(xyz, points, first1)
        xyz2, features2 = self.sa2(xyz1, features1, first2)
        summary = self.sa3(torch.cat([xyz2, features2], -1).transpose(1, 2)).max(2).values[:, None]
        features2 = self.fp3(xyz2, features2, None, summary)
        features1 = self.fp2(xyz1, features1, xyz2, features2)
        one_hot = functional.one_hot(category, self.categories).to(points.dtype)[:, None].expand(-1, xyz.shape[1], -1)
        features = self.fp1(xyz, torch.cat([one_hot, xyz, points], -1), xyz1, features1)
        logits = self.classifier(self.dropout(self.head(features.transpose(1, 2))))
        return functional.log_softmax(logits, 1).transpose(1, 2)


def train_step(batch: dict[str, np.ndarray], categories: int, parts: int) -> Callable[[], int]:
    """A function that takes one Adam step on `batch` and returns the number of shapes."""
    points, category, labels = (torch.from_numpy(batch[key]) for key in ("points", "category", "labels"))
    shapes, count, channels = points.shape
    model = PointNet2Msg(channels, categories, parts)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, weight_decay=1e-4)

    def step() -> int:
        optimizer.zero_grad()
        scores = model(points, category.long(), torch.randint(count, [shapes]), torch.randint(512, [shapes]))
        functional.nll_loss(scores.reshape(-1, parts), labels.long().reshape(-1)).backward()
        optimizer.step()
        return shapes

    return step
