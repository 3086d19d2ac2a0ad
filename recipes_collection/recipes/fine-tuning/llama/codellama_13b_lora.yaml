# @package _global_
# Fine-tune Code Llama 13B with LoRA.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: codellama_13b_instruct
  - override /technique: sft
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
