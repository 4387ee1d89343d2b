"""Serving language models from a fleet's pooled memory. Nothing that trains imports this."""
