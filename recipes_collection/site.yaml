# @package _global_
# A site.yaml in your config folder takes the place of this empty one: see docs/recipes.md.
