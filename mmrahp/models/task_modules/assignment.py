"""Minimum-cost assignment on the CPU."""

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor


def solve_assignments(costs: Tensor) -> tuple[Tensor, Tensor]:
    """The matched rows and columns, [L, m] each, of each matrix of ``costs`` [L, rows, columns]."""
    indices = np.stack([linear_sum_assignment(cost) for cost in costs.numpy()], axis=1)
    rows, columns = torch.from_numpy(indices)
    return rows, columns


def assign_columns(cost: Tensor) -> Tensor:
    """The row [n] of each column of ``cost`` [rows, n] in the minimum-cost assignment.

    With fewer rows than columns, each unassigned column takes its minimum-cost row.
    """
    assigned_rows = cost.argmin(dim=0)
    [rows], [columns] = solve_assignments(cost[None])
    assigned_rows[columns] = rows
    return assigned_rows
