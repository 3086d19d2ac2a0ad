# @package recipes.model
name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
