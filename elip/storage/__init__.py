"""Keeping things on disk safely: outputs, the cache, the hub, model cards and older formats."""
