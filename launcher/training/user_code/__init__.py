"""Rewards, tools and environments run in a process of their own, which loads no torch."""
