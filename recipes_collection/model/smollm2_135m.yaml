# @package recipes.model
name_or_path: HuggingFaceTB/SmolLM2-135M
