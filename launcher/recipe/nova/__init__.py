"""Amazon Nova recipes. AWS's images read them as they stand, so they have a config of their own."""
