# @package recipes.model
name_or_path: google/gemma-4-26B-A4B-it
