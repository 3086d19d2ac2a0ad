# @package recipes.model
name_or_path: deepseek-ai/DeepSeek-R1-Distill-Llama-70B
