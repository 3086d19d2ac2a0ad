"""Each technique gives the one loop its examples and its objective."""
