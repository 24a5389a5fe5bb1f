"""Scene-graph metrics. Import from the submodules: only the Runner's metrics load torch."""
