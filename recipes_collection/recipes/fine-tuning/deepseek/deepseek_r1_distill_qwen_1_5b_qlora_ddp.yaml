# @package _global_
# Fine-tune DeepSeek-R1-Distill-Qwen 1.5B with QLoRA, one copy on each GPU (DDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: deepseek_r1_distill_qwen_1_5b
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    strategy: ddp
