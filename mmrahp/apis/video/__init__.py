"""Scene graphs of videos, cameras and streams.

Nothing is imported here, since `sources` and `events` work without the ``video`` extra.
"""
