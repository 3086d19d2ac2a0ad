# @package _global_
# Fine-tune Code Llama 13B with QLoRA, one copy on each GPU (DDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: codellama_13b_instruct
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  trainer:
    strategy: ddp
