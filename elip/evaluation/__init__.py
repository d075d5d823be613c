"""Two-stage retrieval, scored before and after re-ranking."""
