"""The method: the prompted tower, its KV cache, the scores and their fusion."""
