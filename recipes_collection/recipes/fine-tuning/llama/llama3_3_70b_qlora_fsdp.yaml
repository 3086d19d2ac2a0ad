# @package _global_
# Fine-tune Llama 3.3 70B with QLoRA, sharded over the GPUs (FSDP).
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: llama3_3_70b_instruct
  - override /technique: sft
  - override /tuning: qlora

instance_type: g6e.12xlarge
recipes:
  data:
    max_length: 4096
  trainer:
    strategy: fsdp
