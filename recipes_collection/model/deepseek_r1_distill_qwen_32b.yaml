# @package recipes.model
name_or_path: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B
