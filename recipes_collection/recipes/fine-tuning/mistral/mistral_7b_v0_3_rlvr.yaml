# @package _global_
# Train Mistral 7B v0.3 with GRPO and LoRA on questions whose answer is a number.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: mistral_7b_instruct_v0_3
  - override /technique: rlvr
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  technique:
    rewards: [gsm8k]
    max_new_tokens: 1024
  data:
    max_length: 2048
    system_prompt: "Work it out step by step, and end with a line of the form: #### NUMBER"
