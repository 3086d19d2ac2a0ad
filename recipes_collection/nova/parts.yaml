# The parts that names.yaml lays over each other. The keys are those that AWS's images read.
run:
  run: {data_s3_path: "", output_s3_path: "", mlflow_tracking_uri: "", mlflow_experiment_name: "", mlflow_run_name: ""}

# Nova 1.0: pretraining as it stands, and SFT and DPO with the parts below.
first:
  training_config:
    max_length: 8192
    global_batch_size: 64
    trainer: {max_epochs: 2}
    model:
      hidden_dropout: 0.0
      attention_dropout: 0.0
      ffn_dropout: 0.0
      optim:
        <<: &adam {lr: 1.0e-5, name: distributed_fused_adam, adam_w_mode: true, eps: 1.0e-6, weight_decay: 0.0}
        betas: &betas [0.9, 0.999]
        sched: &schedule {warmup_steps: 10, constant_steps: 0, min_lr: 1.0e-6}
full:
  training_config: {model: {peft: {peft_scheme: null}}}
lora:
  training_config:
    model: {peft: {peft_scheme: lora, lora_tuning: {loraplus_lr_ratio: 16.0, alpha: 128, adapter_dropout: 0.01}}}
full_sft:
  training_config: {model: {optim: {lr: 5.0e-6, sched: {min_lr: 5.0e-7}}}}
dpo:
  training_config: {model: {optim: {eps: 1.0e-8, weight_decay: 0.01}, dpo_cfg: {beta: 0.1}}}
lora_dpo:
  training_config: {model: {peft: {lora_tuning: {loraplus_lr_ratio: 20.0, alpha: 64}}}}

ppo:
  run: {actor_train_replicas: 2, rm_replicas: 1, cm_replicas: 1, actor_generation_replicas: 2, am_replicas: 1}
  ppo_reward: {max_length: 8192, trainer: {num_nodes: "${recipes.run.rm_replicas}"}, model: {global_batch_size: 40}}
  ppo_critic:
    max_length: 8192
    trainer: {num_nodes: "${recipes.run.cm_replicas}"}
    model: {global_batch_size: 32, optim: {<<: *adam, lr: 3.0e-6, betas: *betas}}
  ppo_anchor: {max_length: 8192, trainer: {num_nodes: "${recipes.run.am_replicas}"}, model: {global_batch_size: 40}}
  ppo_actor_generation: {actor_model_max_length: 8192, trainer: {num_nodes: "${recipes.run.actor_generation_replicas}"}}
  ppo_actor_train:
    max_length: 8192
    max_steps: 640
    actor_model_max_length: 8192
    reward_model_max_length: 8192
    trajectory_buffer_scale: 8
    trainer: {num_nodes: "${recipes.run.actor_train_replicas}"}
    model:
      global_batch_size: 160
      ent_coeff: 0
      clip_ratio: 0.2
      lam: 1
      kl_loss_coeff: 0.0
      kl_loss_type: low_var_kl
      kl_reward_penalty_coeff: 0.0
      hidden_dropout: 0.0
      attention_dropout: 0.0
      ffn_dropout: 0.0
      optim: {<<: *adam, lr: 3.0e-6, eps: 1.0e-8, betas: *betas}

distill:
  run: {name: data-distillation-*-teacher, model_name_or_path: ""}
  training_config:  # Its image reads every value as text.
    distillation_data: "true"
    maxNumberOfPrompts: "20000"
    maxResponseLength: "5000"
    minNumberOfPrompts: "0"
    maxInputFileSizeInGB: "2"
    maxLineLengthInKB: "180"
    maxStudentModelFineTuningContextLengthInTokens: "32000"
    teacherModelId: "us.amazon.nova-*-v1:0"
    temperature: "0.7"
    top_p: "0.9"
    customer_bucket: ""
    kms_key: ""

# Nova 2.0.
second_sft:
  run: {data_s3_path: "s3://my-bucket-name/train.jsonl", validation_data_s3_path: "", output_s3_path: "s3://my-bucket-name/outputs/"}
  training_config:
    max_steps: 100
    save_steps: ${oc.select:training_config.max_steps}
    save_top_k: 5
    max_length: 32768
    global_batch_size: 32
    reasoning_enabled: true
    val_check_interval: 2500
    limit_val_batches: 2
    lr_scheduler: {warmup_steps: 15, min_lr: 1.0e-6}
    optim_config: &second_adam {lr: 1.0e-5, weight_decay: 0.0, adam_beta1: 0.9, adam_beta2: 0.95}
    peft: {peft_scheme: "null"}
    model_importance_score: {fine_tuned_model: 1.0}
second_lora:
  training_config: {peft: {peft_scheme: lora, lora_tuning: {alpha: 64, lora_plus_lr_ratio: 64.0}}}
second_pretrain:
  run: {validation_data_s3_path: ""}
  training_config:
    task_type: cpt
    max_length: 8192
    global_batch_size: 256
    trainer: {max_steps: 10, val_check_interval: 10, limit_val_batches: 2}
    model: {hidden_dropout: 0.0, attention_dropout: 0.0}
    optim: {<<: [*adam, *second_adam], optimizer: adam, sched: *schedule}

rft:
  run: {name: my-rft-run}
  training_config:
    reasoning_effort: high
    rollout: {generator: {set_random_seed: true, temperature: 1}}
    trainer: {save_steps: "${oc.select:training_config.trainer.max_steps}", optim_config: *second_adam}
rft_on_hyperpod:
  run: {data_s3_path: "s3://example-bucket/train.jsonl", generation_replicas: 2, rollout_worker_replicas: 1, reward_lambda_arn: ""}
  training_config:
    max_length: 10240
    global_batch_size: 256
    data: {shuffle: false}
    rollout:
      rollout_strategy: {type: off_policy_async, age_tolerance: 2}
      advantage_strategy: {number_generation: 8}
      generator: {max_new_tokens: 8192, top_k: 0}
      rewards: {api_endpoint: {lambda_arn: "${oc.select:run.reward_lambda_arn}", lambda_concurrency_limit: 100}}
    trainer: {max_steps: 100, save_top_k: 5, refit_freq: 4, clip_ratio_high: 0.2, ent_coeff: 0.001, loss_scale: 1,
      optim_config: {lr: 7.0e-7}}
rft_on_hyperpod_lora:
  training_config: {trainer: {peft: {peft_scheme: lora, lora_tuning: {alpha: 32, loraplus_lr_ratio: 64.0}}}}
rft_on_jobs:
  run:
    data_s3_path: s3://<bucket>/<data file>
    reward_lambda_arn: arn:aws:lambda:<region>:<account-id>:function:<function-name>
  training_config:
    max_length: 8192
    global_batch_size: 64
    rollout:
      advantage_strategy: {number_generation: 2}
      generator: {max_new_tokens: 6000, top_k: 1}
      rewards: {api_endpoint: {lambda_arn: "${oc.select:run.reward_lambda_arn}", lambda_concurrency_limit: 12}}
    trainer: {max_steps: 5, ent_coeff: 0.0, kl_loss_coef: 0.001, optim_config: {lr: 1.0e-4}, peft: {peft_scheme: null}}
rft_on_jobs_lora:
  training_config: {trainer: {peft: {peft_scheme: lora, lora_tuning: {alpha: 32, lora_plus_lr_ratio: 64.0}}}}

mtrl:
  recipe_version: 1.0.26
  run: {name: mtrl-nova-lite-2-0-lora, model_type: mtrl}
  batch: {training_batch_size: 32, group_size: 4, val_batch_size: null, val_group_size: 1, val_random_sample: false}
  rl: {advantage_method: group_based, advantage_normalization: true, gamma: 1.0, loss_fn: ppo, clip_low_threshold: 0.8,
    clip_high_threshold: 1.2}
  sampling_params: {temperature: 1.0, top_p: 1.0, max_tokens: 4096}
  val_sampling_params: {temperature: 0.0, top_p: 1.0, max_tokens: 4096}
  val_metrics_config: {pass_k_values: [1, 2, 4, 8, 16, 32], success_threshold: 1.0}
  schedule: {epochs: 1, max_steps: 100, save_every: 5, val_every: 10, val_at_start: true}
  model: {model_name: nova-textgeneration-lite-v2, max_sequence_length: 32768, lora_rank: 32, lora_alpha: 64,
    learning_rate: 1.0e-5, adam_beta1: 0.9, adam_beta2: 0.95, adam_eps: 1.0e-8, weight_decay: 0.01, grad_clip_norm: 1.0,
    lora_plus_lr_ratio: 32.0}
  rollout: {max_concurrency: 96, timeout: 600.0, max_retries: 3, rollout_tps: 5}
  async_config: {max_steps_off_policy: 3}
  data_filter: {max_filter_rate: 0.5, max_repeated_tokens: 30, max_ngram_size: 30}

evaluate:
  run: {replicas: 1}
  evaluation: {metric: all}
  inference: {top_k: -1, top_p: 1.0, temperature: 0, top_logprobs: 0}
answers:
  inference: {max_new_tokens: 8196}
second_answers:
  inference: {max_new_tokens: 32768, reasoning_effort: null}
own_data:
  run: {name: nova-*-byod-eval-job}
  evaluation: {task: gen_qa, strategy: gen_qa}
  processor: {lambda_arn: "", lambda_type: rft, preprocessing: {enabled: false}, postprocessing: {enabled: true},
    aggregation: average}
benchmark:
  run: {name: nova-*-mmlu-eval-job}
  evaluation: {task: mmlu, strategy: zs_cot, metric: accuracy, subtask: ""}
judge:
  run: {name: nova-*-llm-judge-eval-job}
  evaluation: {task: llm_judge, strategy: judge}
  inference: {top_k: 50}
rewarded:
  run: {name: nova-*-rft-eval-job}
  evaluation: {task: rft_eval, strategy: rft_eval}
  rl_env: {reward_lambda_arn: "arn:aws:lambda:<region>:<account_id>:function:<reward-function-name>"}
