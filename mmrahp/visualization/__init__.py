"""Visualizations of scene graphs. ``visualizer`` needs OpenCV, so import it separately."""

from mmrahp.visualization.rendering import draw_graph

__all__ = ['draw_graph']
