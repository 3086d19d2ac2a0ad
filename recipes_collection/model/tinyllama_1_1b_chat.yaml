# @package recipes.model
name_or_path: TinyLlama/TinyLlama-1.1B-Chat-v1.0
