# AWS's names for its Nova recipes. Each is a model, some of parts.yaml in order, then `set`, then the model's own values.
# `*` stands for the model's word. `called` names the run, and the MLflow experiment and run after it.
models:
  micro: {model_type: "amazon.nova-micro-v1:0:128k", model_name_or_path: nova-micro/prod}
  lite: {model_type: "amazon.nova-lite-v1:0:300k", model_name_or_path: nova-lite/prod}
  pro: {model_type: "amazon.nova-pro-v1:0:300k", model_name_or_path: nova-pro/prod}
  premier: {model_type: "amazon.nova-premier-v1:0:300k"}
  lite-v2: {model_type: "amazon.nova-2-lite-v1:0:256k", model_name_or_path: nova-lite-2/prod}

words:
  nodes: run.replicas
  length: training_config.max_length
  batch: training_config.global_batch_size
  epochs: training_config.trainer.max_epochs

# The first of each list is the default.
instances:
  g_12x: [g5.12xlarge, g6.12xlarge]
  g_48x: [g5.48xlarge, g6.48xlarge]
  p4d: [p4d.24xlarge]
  p5: [p5.48xlarge]
  p5_p5en: [p5.48xlarge, p5en.48xlarge]
  p5en_p5: [p5en.48xlarge, p5.48xlarge]
  p5_p4d: [p5.48xlarge, p4d.24xlarge]
  any_p: [p5.48xlarge, p4d.24xlarge, p5en.48xlarge]
  p5_or_g: [p5.48xlarge, g5.12xlarge, g5.24xlarge, g6.12xlarge, g6.24xlarge]
  p5_or_any_g: [p5.48xlarge, g5.12xlarge, g5.24xlarge, g6.12xlarge, g6.24xlarge, g6.48xlarge]
  cpu: [r5.24xlarge]
  none: []

families:
  - prefix: fine-tuning/nova/nova_1_0/nova_*/SFT/nova_*_1_0_
    parts: [run, first, lora]
    called: my-lora
    recipes:
      g5_g6_12x_gpu_lora_sft: {instances: g_12x, set: {nodes: 1}, for: {micro: {}, lite: {}}}
      g5_g6_48x_gpu_lora_sft: {instances: g_48x, set: {nodes: 1}, for: {micro: {}, lite: {}}}
      p5_p4d_gpu_lora_sft: {instances: any_p, set: {length: 32768},
        for: {micro: {nodes: 2}, lite: {nodes: 4}, pro: {nodes: 6, batch: 32}}}
  - prefix: fine-tuning/nova/nova_1_0/nova_*/SFT/nova_*_1_0_
    parts: [run, first, full, full_sft]
    called: my-fullrank
    recipes:
      g5_g6_48x_gpu_sft: {instances: g_48x, for: {micro: {nodes: 1, length: 4096}}}
      p5_p4d_gpu_sft: {instances: any_p, set: {length: 32768, batch: 16, epochs: 1}, for: {micro: {nodes: 2}, lite: {nodes: 4}}}
      p5_gpu_sft: {instances: p5_p5en, for: {pro: {nodes: 6, length: 32768, batch: 16}}}
  - prefix: fine-tuning/nova/nova_1_0/nova_*/DPO/nova_*_1_0_
    parts: [run, first, lora, dpo, lora_dpo]
    called: my-lora
    recipes:
      g5_g6_12x_gpu_lora_dpo: {instances: g_12x, set: {nodes: 1, length: 4096}, for: {micro: {}}}
      g5_g6_48x_gpu_lora_dpo: {instances: g_48x, set: {nodes: 1, length: 4096}, for: {micro: {}, lite: {}}}
      p5_p4d_gpu_lora_dpo: {instances: any_p, set: {length: 16384},
        for: {micro: {nodes: 2}, lite: {nodes: 4}, pro: {nodes: 6, batch: 32}}}
  - prefix: fine-tuning/nova/nova_1_0/nova_*/DPO/nova_*_1_0_
    parts: [run, first, full, dpo]
    called: my-fullrank
    set: {length: 16384, epochs: 3}
    recipes:
      p5_p4d_gpu_dpo: {instances: any_p, for: {micro: {nodes: 2}, lite: {nodes: 4}}}
      p4d_gpu_dpo: {instances: p4d, for: {pro: {nodes: 12, batch: 32}}}
      p5_gpu_dpo: {instances: p5_p5en, for: {pro: {nodes: 6, batch: 32}}}
  - prefix: fine-tuning/nova/nova_1_0/nova_*/PPO/nova_*_1_0_
    parts: [run, ppo]
    called: my-ppo
    recipes:
      p5_gpu_ppo:
        instances: p5
        for:
          micro: {ppo_actor_train.max_steps: 520, ppo_actor_train.model.global_batch_size: 256}
          lite: {}
          pro: {ppo_actor_train.max_steps: 1040, run.actor_train_replicas: 6}
  - prefix: fine-tuning/nova/nova_1_0/nova_*/distill/nova_*_1_0_
    parts: [distill]
    recipes:
      r5_cpu_distill: {instances: cpu, for: {pro: {}, premier: {}}}
  - prefix: training/nova/nova_1_0/nova_*/CPT/nova_*_1_0_
    parts: [run, first]
    called: my-cpt
    instances: p5
    set: {batch: 256, epochs: 1}
    recipes:
      p5x8_gpu_pretrain: {for: {micro: {nodes: 8}}}
      p5x16_gpu_pretrain: {for: {lite: {nodes: 16}}}
      p5x24_gpu_pretrain: {for: {pro: {nodes: 24}}}
  - prefix: evaluation/nova/nova_1_0/nova_*/nova_*_1_0_p5_48xl_gpu_
    parts: [run, evaluate]
    for: {micro: {instances: p5_or_g}, lite: {instances: p5_or_any_g}, pro: {instances: p5}}
    recipes:
      bring_your_own_dataset_eval: {parts: [answers, own_data]}
      general_text_benchmark_eval: {parts: [answers, benchmark]}
      general_multi_modal_benchmark_eval: {parts: [answers, benchmark], set: {evaluation.task: mmmu},
        for: {lite: {instances: p5_or_any_g}, pro: {instances: p5}}}
      llm_judge_eval: {parts: [judge]}
      rft_eval: {parts: [answers, rewarded], set: {run.model_name_or_path: "s3://escrow_bucket/model_location or nova-*/prod"}}

  - prefix: fine-tuning/nova/nova_2_0/nova_lite/SFT/nova_lite_2_0_
    parts: [run, second_sft]
    instances: any_p
    recipes:
      p5_gpu_lora_sft: {parts: [second_lora], called: my-lora-sft, for: {lite-v2: {nodes: 1}}}
      p5_gpu_sft: {called: my-full-rank-sft, for: {lite-v2: {nodes: 4}}}
  - prefix: fine-tuning/nova/nova_2_0/nova_lite/RFT/nova_lite_2_0_
    parts: [run, rft, rft_on_hyperpod]
    called: my-rft
    instances: p5_p5en
    for: {lite-v2: {nodes: 2}}
    recipes:
      p5_gpu_lora_rft: {parts: [rft_on_hyperpod_lora]}
      p5_gpu_rft: {}
  - prefix: fine-tuning/nova/nova_2_0/nova_lite/RFT/nova_lite_v2_smtj_
    parts: [rft, rft_on_jobs]
    for: {lite-v2: {nodes: 4}}
    recipes:
      p5_p5en_gpu_lora_rft: {parts: [rft_on_jobs_lora], instances: p5_p5en}
      p5_p5en_gpu_rft: {instances: p5en_p5}
  - prefix: fine-tuning/nova/nova_2_0/nova_lite/MTRL/
    parts: [mtrl]
    recipes:
      mtrl_nova_lite_2_0_lora: {instances: none, for: {in-its-part: {}}}
  - prefix: training/nova/nova_2_0/nova_lite/CPT/nova_lite_2_0_
    parts: [run, second_pretrain]
    called: my-cpt
    recipes:
      p5x8_gpu_pretrain: {instances: p5, for: {lite-v2: {nodes: 8}}}
  - prefix: evaluation/nova/nova_2_0/nova_lite/nova_lite_2_0_p5_48xl_gpu_
    parts: [run, evaluate]
    instances: p5_p4d
    for: {lite-v2: {}}
    recipes:
      bring_your_own_dataset_eval: {parts: [second_answers, own_data], set: {processor.preset_reward_function: ""}}
      general_text_benchmark_eval: {parts: [second_answers, benchmark]}
      general_multi_modal_benchmark_eval: {parts: [second_answers, benchmark], set: {evaluation.task: mmmu}}
      rft_eval: {parts: [second_answers, rewarded]}
      rubric_llm_judge_eval: {parts: [judge], set: {run.name: nova-*-rubric-llm-judge-eval-job,
        evaluation.task: rubric_llm_judge, inference.max_new_tokens: 32768}}
