# @package _global_
# Train Mistral 7B v0.3 with GRPO and LoRA, judged by GPT-OSS 120B on Bedrock.
# Hardware: 1 x g6e.12xlarge (4 L40S, 48 GB each).
defaults:
  - override /model: mistral_7b_instruct_v0_3
  - override /technique: rlaif
  - override /tuning: lora

instance_type: g6e.12xlarge
recipes:
  technique:
    max_new_tokens: 1024
    judge:
      model: bedrock/openai.gpt-oss-120b-1:0
      rubric: builtin:helpfulness
  data:
    max_length: 3072
