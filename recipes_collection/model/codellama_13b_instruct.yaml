# @package recipes.model
name_or_path: codellama/CodeLlama-13b-Instruct-hf
