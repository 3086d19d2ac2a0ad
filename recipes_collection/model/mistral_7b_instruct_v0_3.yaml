# @package recipes.model
name_or_path: mistralai/Mistral-7B-Instruct-v0.3
