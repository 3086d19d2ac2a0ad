# @package _global_
# Fine-tune DeepSeek-R1-Distill-Llama 8B with QLoRA, sharded over the GPUs (FSDP).
# Hardware: 1 x g5.12xlarge (4 A10G, 24 GB each).
defaults:
  - override /model: deepseek_r1_distill_llama_8b
  - override /technique: sft
  - override /tuning: qlora

instance_type: g5.12xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    strategy: fsdp
