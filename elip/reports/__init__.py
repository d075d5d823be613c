"""Drawing results: HTML pages, charts, tables and heat maps."""
