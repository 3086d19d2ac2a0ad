# @package _global_
# Fine-tune DeepSeek-R1-Distill-Llama 70B with QLoRA, sharded over the GPUs (FSDP).
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: deepseek_r1_distill_llama_70b
  - override /technique: sft
  - override /tuning: qlora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    strategy: fsdp
