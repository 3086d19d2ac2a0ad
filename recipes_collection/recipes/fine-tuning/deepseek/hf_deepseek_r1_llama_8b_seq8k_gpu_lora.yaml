# @package _global_
# Fine-tune DeepSeek-R1-Distill-Llama 8B with LoRA, on examples of up to 8,192 tokens, on Slurm.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /cluster: slurm
  - override /model: deepseek_r1_distill_llama_8b
  - override /technique: sft
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  data:
    max_length: 8192
