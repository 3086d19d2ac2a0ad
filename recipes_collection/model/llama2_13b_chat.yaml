# @package recipes.model
name_or_path: meta-llama/Llama-2-13b-chat-hf
