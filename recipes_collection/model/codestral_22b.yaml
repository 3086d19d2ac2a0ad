# @package recipes.model
name_or_path: mistralai/Codestral-22B-v0.1
