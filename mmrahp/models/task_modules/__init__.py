"""Samplers, matchers and ranking: the components that have no weights."""
