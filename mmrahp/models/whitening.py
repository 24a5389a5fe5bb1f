"""A fixed projection that decorrelates an encoder's embeddings."""

import torch
from torch import Tensor, nn


class Whitening(nn.Module):
    """PCA to ``out_dim``, with each component scaled by its variance to the power -1/4.

    Embeddings of related texts are nearly collinear. This partial whitening separates them without
    amplifying noise as much as full whitening does. The output's mean variance is 1.
    """

    mean: Tensor
    components: Tensor

    def __init__(self, in_dim: int, out_dim: int) -> None:
        super().__init__()
        self.register_buffer('mean', torch.zeros(in_dim))
        # Float16 halves its share of a checkpoint.
        self.register_buffer('components', torch.zeros(in_dim, out_dim, dtype=torch.float16))

    def fit(self, samples: Tensor) -> None:
        """Fit to ``samples`` [n, in_dim]."""
        self.mean.copy_(samples.float().mean(dim=0))
        centered = (samples.to(self.mean) - self.mean).double()
        variances, vectors = torch.linalg.eigh(centered.T @ centered / len(samples))
        count = self.components.shape[1]
        variances, vectors = variances.flip(0)[:count].clamp(min=0), vectors.flip(1)[:, :count]
        # Components beyond the samples' rank stay zero.
        scales = torch.where(variances > 1e-8, variances**-0.25, 0)
        self.components.copy_(
            vectors * scales / (variances * scales**2).mean().sqrt().clamp(min=1e-8)
        )

    def forward(self, values: Tensor) -> Tensor:
        """[..., in_dim] -> [..., out_dim]."""
        return (values.float() - self.mean) @ self.components.float()
