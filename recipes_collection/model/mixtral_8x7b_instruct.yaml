# @package recipes.model
name_or_path: mistralai/Mixtral-8x7B-Instruct-v0.1
