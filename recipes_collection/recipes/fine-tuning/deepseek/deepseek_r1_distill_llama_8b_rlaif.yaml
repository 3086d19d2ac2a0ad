# @package _global_
# Train DeepSeek-R1-Distill-Llama 8B with GRPO and LoRA, judged by GPT-OSS 120B on Bedrock.
# Hardware: 1 x p5.48xlarge (8 H100, 80 GB each).
defaults:
  - override /model: deepseek_r1_distill_llama_8b
  - override /technique: rlaif
  - override /tuning: lora

instance_type: p5.48xlarge
recipes:
  technique:
    max_new_tokens: 4096
    judge:
      model: bedrock/openai.gpt-oss-120b-1:0
      rubric: builtin:helpfulness
  data:
    max_length: 6144
