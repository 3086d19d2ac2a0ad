# @package recipes.model
name_or_path: Qwen/Qwen3-8B
