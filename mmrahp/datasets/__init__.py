"""Datasets. Only ``dataset`` and ``transforms`` load torch, so import from the module."""
