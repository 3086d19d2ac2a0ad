# @package _global_
# Fine-tune Qwen3 8B with LoRA and a KL term against forgetting. Add recipes.technique.kl_data=FILE of general text.
# Hardware: 1 x g6e.2xlarge (one L40S, 48 GB).
defaults:
  - override /model: qwen3_8b
  - override /technique: sft
  - override /tuning: lora

instance_type: g6e.2xlarge
recipes:
  technique:
    kl_weight: 1.0
  data:
    val_fraction: 0.05
