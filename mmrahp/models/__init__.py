"""Scene-graph models and their components."""
