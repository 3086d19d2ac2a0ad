# @package recipes.model
name_or_path: google/gemma-4-31B-it
