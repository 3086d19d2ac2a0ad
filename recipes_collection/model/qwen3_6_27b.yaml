# @package recipes.model
name_or_path: Qwen/Qwen3.6-27B
