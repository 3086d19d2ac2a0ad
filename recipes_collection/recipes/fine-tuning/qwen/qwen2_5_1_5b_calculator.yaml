# @package _global_
# Teach Qwen2.5 1.5B to use a calculator on questions whose answer is a number, with multi-turn GRPO.
# Hardware: 1 x g6e.2xlarge (one L40S, 48 GB).
defaults:
  - override /model: qwen2_5_1_5b_instruct
  - override /technique: mtrl
  - override /tuning: lora

instance_type: g6e.2xlarge
recipes:
  technique:
    tools: [builtin:calculator]
    rewards: [gsm8k]
    max_turns: 6
    max_new_tokens: 256
  data:
    max_length: 2048
    system_prompt: "Use the calculator for all arithmetic, and end with a line of the form: #### NUMBER"
