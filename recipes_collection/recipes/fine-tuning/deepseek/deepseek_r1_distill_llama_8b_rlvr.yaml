# @package _global_
# Train DeepSeek-R1-Distill-Llama 8B with GRPO and LoRA on questions whose answer is a number.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: deepseek_r1_distill_llama_8b
  - override /technique: rlvr
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  technique:
    rewards: [gsm8k]
    max_new_tokens: 4096
  data:
    max_length: 5120
    system_prompt: "Work it out step by step, and end with a line of the form: #### NUMBER"
