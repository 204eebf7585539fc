"""Modules that a single learner needs: TagFex's attention, and DS-AL's head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class MergeAttention(nn.Module):
    """The task backbone's positions attend to their own and to the task-agnostic backbone's."""

    def __init__(self, width: int, head: nn.Module) -> None:
        super().__init__()
        self.task_norm, self.agnostic_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        # the queries, then the keys and values of each backbone
        self.weights = nn.Parameter(torch.randn(5, width, width) / width**0.5)  # Xavier-normal
        self.head = head

    def forward(self, task_map: Tensor, agnostic_map: Tensor) -> Tensor:
        """[B, width, H, W] twice -> the logits of the new classes."""
        task = self.task_norm(task_map.flatten(2).mT)
        agnostic = self.agnostic_norm(agnostic_map.flatten(2).mT)
        query, *pairs = (
            (tokens @ weight).unflatten(2, (8, -1)).transpose(1, 2)  # 8 heads
            for tokens, weight in zip([task] * 3 + [agnostic] * 2, self.weights, strict=True)
        )
        keys, values = torch.cat(pairs[0::2], dim=2), torch.cat(pairs[1::2], dim=2)
        return self.head(F.scaled_dot_product_attention(query, keys, values).mean(dim=2).flatten(1))


class RidgeHead(nn.Module):
    """scores = ReLU(h) W₀ + 0.6 · tanh(h) W₁, where h is a fixed random projection. In float64.

    These are regression scores near 0..1, not logits.
    """

    B: Tensor
    W: Tensor

    def __init__(self, features: int, hidden: int) -> None:
        super().__init__()
        uniform = torch.empty(features, hidden, dtype=torch.float64).uniform_(-1, 1)
        self.register_buffer("B", uniform / features**0.5)
        self.register_buffer("W", torch.zeros(2, hidden, 0, dtype=torch.float64))

    @property
    def out_features(self) -> int:
        return self.W.shape[2]

    def streams(self, features: Tensor) -> tuple[Tensor, Tensor]:
        h = features.double() @ self.B
        return h.relu(), h.tanh_()

    def forward(self, features: Tensor) -> Tensor:
        main, compensation = self.streams(features)
        return main @ self.W[0] + 0.6 * (compensation @ self.W[1])


def ridge_update(R: Tensor, W: Tensor, X: Tensor, Y: Tensor) -> None:
    """Recursive least squares, in place: R stays (XᵀX + γI)⁻¹ and W stays R XᵀY over all rows."""
    XR = X @ R
    R -= XR.T @ torch.linalg.solve(XR @ X.T + torch.eye(len(X), device=X.device), XR)
    W += R @ (X.T @ (Y - X @ W))
