"""`elip serve`: an index or a model behind HTTP. It needs the extra `serve`."""
