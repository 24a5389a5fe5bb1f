"""Converters from the checkpoints that other projects released to mmrahp checkpoints."""
