# @package recipes.technique
name: distill
