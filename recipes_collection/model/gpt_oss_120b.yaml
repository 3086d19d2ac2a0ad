# @package recipes.model
name_or_path: openai/gpt-oss-120b
