# @package recipes.model
name_or_path: Qwen/Qwen2.5-3B-Instruct
