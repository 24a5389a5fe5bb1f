"""Lay out the boxes of a graph's nodes and edge labels without overlaps.

Each edge is subdivided by a vertex for its label. That separates labels and parallel edges
without a special case.
"""

import numpy as np

_HOP_LENGTH = np.array([92.0, 58.0])  # from a node to its edge's label; text is wider than tall
_GAP = np.array([10.0, 8.0])  # between any two boxes
_ARROW_GAP = np.array([30.0, 24.0])  # between a label and its own nodes
_COMPONENT_GAP = np.array([36.0, 28.0])  # between connected components
_RESTART_COUNT = 8
_TARGET_ASPECT_RATIO = 1.15  # width / height


def compute_centers(sizes: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the box centers [N + E, 2], in a layout whose top left is (0, 0).

    Args:
        sizes: Width and height [N + E, 2] of the N nodes, then of the E edges' labels.
        edges: Each edge's two nodes [E, 2].
    """
    count = len(sizes)
    label_indices = np.arange(count - len(edges), count)
    hops = np.full((count, count), np.inf)
    for endpoints in edges.T:
        hops[endpoints, label_indices] = hops[label_indices, endpoints] = 1
    np.fill_diagonal(hops, 0)
    for intermediate in range(count):
        hops = np.minimum(hops, hops[:, intermediate, None] + hops[intermediate])

    chains = np.stack([edges[:, 0], label_indices, edges[:, 1]], axis=1)
    components = [np.flatnonzero(row) for row in np.unique(np.isfinite(hops), axis=0)]
    components.sort(key=lambda component: (-len(component), component[0]))
    centers = np.zeros((count, 2))
    extents = np.zeros((len(components), 2))
    for index, component in enumerate(components):
        component_chains = np.searchsorted(component, chains[np.isin(label_indices, component)])
        points = _layout_component(
            sizes[component], hops[np.ix_(component, component)], component_chains
        )
        centers[component] = points - (points - sizes[component] / 2).min(axis=0)
        extents[index] = (centers[component] + sizes[component] / 2).max(axis=0)
    for component, origin in zip(components, _pack_components(extents), strict=True):
        centers[component] += origin
    return centers


def _layout_component(sizes: np.ndarray, hops: np.ndarray, chains: np.ndarray) -> np.ndarray:
    """Lay out one connected component, given its (subject, label, object) chains [E, 3]."""
    if len(sizes) == 1:
        return np.zeros((1, 2))
    # Nodes are optimized first: randomly initialized labels end in poor local minima.
    node_count = len(sizes) - len(chains)
    noise = np.random.default_rng(0).normal(size=(_RESTART_COUNT, len(sizes), 2)) @ (1, 1j)
    nodes = _minimize_stress(noise[:, :node_count], hops[:node_count, :node_count], steps=60)
    midpoints = nodes[:, chains[:, ::2]].mean(axis=2) + 0.01 * noise[:, node_count:]
    candidates = _minimize_stress(np.concatenate([nodes, midpoints], axis=1), hops, steps=15)
    points = min(candidates, key=lambda candidate: _compute_clutter(candidate, hops, chains))
    points = points * np.clip(len(chains) / node_count, 1, 3) ** 0.6  # cycles need more space
    gaps = np.where((hops == 1)[..., None], _ARROW_GAP, _GAP)
    return _remove_overlaps(
        _rotate_layout(points, chains) * _HOP_LENGTH, (sizes[:, None] + sizes) / 2 + gaps
    )


def _minimize_stress(points: np.ndarray, hops: np.ndarray, steps: int) -> np.ndarray:
    """Move complex points [starts, n] until their distances approximate ``hops`` (SMACOF)."""
    inverse_hops = np.divide(1, hops, out=np.zeros_like(hops), where=hops > 0)
    weights = inverse_hops**2
    inverse_laplacian = np.linalg.pinv(np.diag(weights.sum(axis=1)) - weights, hermitian=True)
    for _ in range(steps):
        offsets = points[:, :, None] - points[:, None]
        points = (offsets * (inverse_hops / (np.abs(offsets) + 1e-9))).sum(
            axis=2
        ) @ inverse_laplacian
    return points


def _compute_clutter(points: np.ndarray, hops: np.ndarray, chains: np.ndarray) -> float:
    """Count edge crossings and close point pairs; the mean stress breaks ties."""
    starts = points[np.concatenate([chains[:, 0], chains[:, 2]])]
    endpoints = points[np.tile(chains[:, 1], 2)]
    directions = (endpoints - starts).conj()[:, None]
    sides = (directions * (starts - starts[:, None])).imag * (
        directions * (endpoints - starts[:, None])
    ).imag
    straddles = sides < -1e-9
    distances = np.abs(points[:, None] - points)
    stress = ((distances - hops) / np.maximum(hops, 1)) ** 2
    return ((straddles & straddles.T).sum() + (distances < 0.6).sum()) / 2 + stress.mean()


def _rotate_layout(points: np.ndarray, chains: np.ndarray) -> np.ndarray:
    """Rotate complex points to a compact layout [n, 2] whose edges mostly point rightward."""
    first = points[chains[0, 1]] - points[chains[0, 0]]
    rotations = points * np.exp(1j * (np.radians(np.arange(0, 360, 15)) - np.angle(first)))[:, None]
    width = (np.ptp(rotations.real, axis=1) + 1) * _HOP_LENGTH[0]
    height = (np.ptp(rotations.imag, axis=1) + 1) * _HOP_LENGTH[1]
    rightward = (rotations[:, chains[:, 2]] - rotations[:, chains[:, 0]]).real.mean(axis=1)
    size_cost = np.maximum(np.maximum(width / _TARGET_ASPECT_RATIO, height), 480)
    best = rotations[np.argmin(size_cost + 0.15 * height - 25 * rightward)]
    return np.stack([best.real, best.imag], axis=1)


def _remove_overlaps(points: np.ndarray, min_distances: np.ndarray) -> np.ndarray:
    """Push points [n, 2] apart until pairs are `min_distances` [n, n, 2] apart in x or y."""
    count = len(points)
    order = np.sign(np.arange(count)[:, None] - np.arange(count))[..., None]
    for iteration in range(1, 1000):
        offsets = points[:, None] - points + 1e-3 * order  # separates equal points
        depths = min_distances - np.abs(offsets)
        overlaps = (depths > 0).all(axis=2, keepdims=True) & (order != 0)
        if not overlaps.any():
            break
        axis_mask = np.arange(2) == (depths / _HOP_LENGTH).argmin(axis=2)[..., None]
        points = points + (np.sign(offsets) * (depths / 2 + 0.5) * axis_mask * overlaps).sum(axis=1)
        if iteration % 10 == 0:  # a dense cluster converges only if it expands
            points *= 1.04
    return points


def _pack_components(extents: np.ndarray) -> np.ndarray:
    """Return the origins [P, 2] of components in centered rows, at the most compact width."""
    padded = extents + _COMPONENT_GAP
    max_width = padded[:, 0].max()
    packings = [
        _pack_rows(padded, width) for width in np.linspace(max_width, max(max_width, 1100), 12)
    ]
    return min(
        packings,
        key=lambda origins: ((origins + padded).max(axis=0) / (_TARGET_ASPECT_RATIO, 1)).max(),
    )


def _pack_rows(extents: np.ndarray, width: float) -> np.ndarray:
    rows: list[list[int]] = []
    for index, extent in enumerate(extents):
        fitting_rows = (row for row in rows if extents[row, 0].sum() + extent[0] <= width)
        if row := next(fitting_rows, None):
            row.append(index)
        else:
            rows.append([index])
    origins, top = np.zeros_like(extents), 0.0
    for row in rows:
        widths, heights = extents[row].T
        origins[row, 0] = widths.cumsum() - widths - widths.sum() / 2
        origins[row, 1] = top + (heights.max() - heights) / 2
        top += heights.max()
    return origins - origins.min(axis=0)
