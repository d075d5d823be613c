"""A stored index of a user's images, and searching it."""
