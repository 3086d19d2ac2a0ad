# @package recipes.model
name_or_path: Qwen/Qwen3.5-9B
