# @package recipes.model
name_or_path: meta-llama/Llama-4-Scout-17B-16E-Instruct
