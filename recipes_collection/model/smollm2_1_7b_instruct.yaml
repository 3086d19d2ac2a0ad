# @package recipes.model
name_or_path: HuggingFaceTB/SmolLM2-1.7B-Instruct
