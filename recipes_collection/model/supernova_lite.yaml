# @package recipes.model
name_or_path: arcee-ai/Llama-3.1-SuperNova-Lite
