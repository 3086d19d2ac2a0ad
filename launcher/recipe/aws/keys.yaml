# The keys of aws/sagemaker-hyperpod-recipes that we spell another way or lack, grouped by how they start.
# ../key_rules.py explains the rules. `convert` names a function in conversions.py.

reasons:
  label: it is only a label
  parallelism: the planner chooses the sharding and the micro-batches
  own_code: the job runs Hyperlaunch's own trainer
  no_critic: GRPO has no critic and no reward model
  rollouts: the job sets up its generator itself
  switched_off: it belongs to a feature that is off
  images: pictures are found in the data, and the model's own processor prepares them
  vision: the vision tower is frozen unless recipes.tuning.train_vision is set
  resuming: the same command continues a run, and fresh=true starts again
  all_of_val: validation covers all of recipes.data.val
  generation: training generates no text with it
  tracking: metrics go to metrics.jsonl at every step
  checkpoints: checkpoints are always sharded and resumable, and model/ loads with transformers or PEFT
  recovery: recovery is always within the process, and needs no settings
  elastic: the global batch and the learning rate stay as set on any number of nodes
  template: the model's own chat template is used, unless recipes.model.chat_template gives another
  data: the data is detected and tokenized without it

keys:
  "":
    run.name: recipes.run.name_prefix
    container_mounts: cluster.container_mounts
    hydra.*|hydra/*: {unused: Hydra writes no logs or folders here}
    entry_module|git.use_default|git.entry_module|git.entry_script|git.update_adapter: {unused: own_code}
    git.repo_url_or_path|git.branch|git.commit|git.token: {only: [], instead: run your own code with technique=script}
  cluster:
    ray_submission_mode|cpu_instance_type: {unused: own_code}
    sm_jobs_config.pysdk_launch_executor: {unused: own_code}
    sm_jobs_config.recipe_overrides|sm_jobs_config.recipe_overrides.*: {only: [], instead: set the keys under recipes}
  cluster.sm_jobs_config.additional_estimator_kwargs:
    enable_remote_debug: {only: [false]}
    role: cluster.sm_jobs_config.role
    max_run: cluster.sm_jobs_config.max_run
    volume_size: cluster.sm_jobs_config.volume_size
    subnets: cluster.sm_jobs_config.subnets
    security_group_ids: cluster.sm_jobs_config.security_group_ids
    keep_alive_period_in_seconds: cluster.sm_jobs_config.keep_alive_period_in_seconds
    use_spot_instances: cluster.sm_jobs_config.use_spot_instances
    max_wait: cluster.sm_jobs_config.max_wait
    checkpoint_s3_uri: cluster.sm_jobs_config.checkpoint_s3_uri
    tags: cluster.sm_jobs_config.tags
  training_cfg:
    entry_script: {convert: custom_script}
    run.name: recipes.run.name_prefix
    run.nodes: recipes.trainer.num_nodes
    run.ntasks_per_node: recipes.trainer.devices

  recipes:
    display_name|version|run.model_type|run.base_model_name: {unused: label}
    instance_types: {unused: instance_type chooses the machine}
    run.results_dir: {unused: the run folder is under base_results_dir}
    run.hf_access_token: recipes.model.hf_access_token
    run.model_name_or_path: recipes.model.name_or_path
    run.data_s3_path: recipes.data.train
    run.replicas: recipes.trainer.num_nodes
    output.eval_results_dir: {to: recipes.exp_manager.exp_dir, convert: results_folder}
    output.eval_tensorboard_results_dir: recipes.exp_manager.tensorboard
    output.mlflow_tracking_uri: recipes.exp_manager.mlflow
    output.mlflow_experiment_name: recipes.exp_manager.mlflow_experiment
    output.mlflow_run_name: recipes.exp_manager.mlflow_run_name
    output.mlflow_run_id: recipes.exp_manager.mlflow_run_id
    output.kms_key_id: {only: [], instead: encrypt the bucket or the volume}
    scale_config.*: {unused: elastic}
    elastic_policy.use_graceful_shutdown: {unused: a job always saves when it is asked to stop}
    elastic_policy.graceful_shutdown_timeout|elastic_policy.scaling_timeout: {unused: the operator's own limits apply}
    ray_cluster.worker_nodes.replicas: recipes.trainer.num_nodes
    ray_cluster.worker_nodes.gpu: recipes.trainer.devices
    ray_cluster.*: {unused: the job runs without Ray}

    # Evaluation recipes.
    evaluation.task|evaluation.subtask|evaluation.strategy|llm_as_judge.metrics: {convert: part_of_evaluation}
    processor.preset_reward_function|processor.lambda_arn|processor.postprocessing.enabled: {convert: part_of_evaluation}
    evaluation.metric: {unused: every metric of the task is reported}
    processor.aggregation: {only: [average], instead: "combine the scores in predictions/ yourself"}
    inference.max_model_len: recipes.data.max_length
    inference.max_new_tokens: recipes.evaluation.max_new_tokens
    inference.temperature: recipes.evaluation.temperature
    inference.top_p: recipes.evaluation.top_p
    inference.top_k: {to: recipes.evaluation.top_k, values: {-1: 0}}
    run.judge_model_id: {to: recipes.evaluation.judge.model, convert: on_bedrock}
    run.inference_data_s3_path: recipes.evaluation.answers
    run.base_model_inference_data_s3_path: recipes.evaluation.base_answers
    llm_as_judge.custom_metrics: {only: [], instead: "put each in a file, and name it in recipes.evaluation.judge.rubrics"}

    # The evaluation of multi-turn RL.
    eval_sampling_params.max_tokens: recipes.evaluation.max_new_tokens
    eval_sampling_params.temperature: recipes.evaluation.temperature
    eval_sampling_params.top_p: recipes.evaluation.top_p
    batch.eval_group_size: {only: [1], differs: each prompt is answered once}
    batch.eval_batch_size: {only: [], differs: "every prompt is scored, unless recipes.evaluation.sample is set"}
    batch.eval_random_sample: {only: [false], differs: recipes.evaluation.sample always draws at random}
    eval_metrics_config.pass_k_values: {only: [], differs: "the metrics' means are reported, and no pass@k"}
    eval_metrics_config.success_threshold: {only: [], differs: scores are not turned into passes and failures}

    # Multi-turn RL recipes.
    sampling_params.max_tokens: recipes.technique.max_new_tokens
    async_config.max_steps_off_policy: {only: [0], differs: "a step samples from the current weights, unless recipes.technique.max_staleness=1"}

    # Checkpointless recipes.
    trainer.max_steps: recipes.training.max_steps
    trainer.val_check_interval: recipes.training.val_steps
    trainer.log_every_n_steps: {unused: tracking}
    trainer.limit_val_batches: {unused: all_of_val}
    data.seq_length: recipes.data.max_length
    data.global_batch_size: recipes.training.global_batch_size
    data.micro_batch_size|dataset.num_workers|resources.hugepages|resources.memory: {unused: parallelism}
    dataset.dataset_path: recipes.data.train
    log_dir: recipes.exp_manager.checkpoint_dir
    log.ckpt.every_n_train_steps: recipes.exp_manager.save_steps
    log.ckpt.save_top_k: recipes.exp_manager.keep_checkpoints
    resume.restore_config.path: recipes.model.name_or_path
    resume.resume_if_exists: {only: [true], instead: start again with fresh=true}
    optim.config.lr: recipes.training.learning_rate
    optim.config.weight_decay: recipes.training.weight_decay
    optim.config.adam_beta1: recipes.training.adam_beta1
    optim.config.adam_beta2: recipes.training.adam_beta2
    optim.config.adam_eps: recipes.training.adam_epsilon
    dataset.shuffle: recipes.training.shuffle
    optim.config.clip_grad: recipes.training.max_grad_norm
    optim.lr_scheduler.warmup_steps: recipes.training.warmup_steps
    optim.lr_scheduler.min_lr: {to: recipes.training.min_learning_rate_ratio, convert: ratio_to_learning_rate}
    strategy.context_parallel_size: &context_parallel {to: recipes.trainer.context_parallel, convert: context_parallel}
    strategy.*_parallel_size: {unused: parallelism}
    strategy.num_distributed_optimizer_instances: {unused: the planner keeps two replicas}
    plugins.precision: {to: recipes.model.dtype, values: {bf16-mixed: auto, bf16: auto, 32: float32}}
    callbacks*.enable_checkpointless: recipes.checkpointless.enabled
    callbacks*.enable_inprocess|callbacks*.enable_checksum|mmap.*: {unused: recovery}

  # Its first release, which its README still shows.
  recipes.model:
    data.train_dir: recipes.data.train
    data.val_dir: recipes.data.val
    hf_model_name_or_path: recipes.model.name_or_path
    max_context_width: recipes.data.max_length
    train_batch_size: {to: recipes.training.global_batch_size, convert: times_world_size}
    val_batch_size|shard_degree: {unused: parallelism}
    context_parallel_degree: *context_parallel
    offload_activations: &activation_offload {to: recipes.training.activation_offload, convert: on_or_auto}
    seed: recipes.run.seed
    do_finetune: {only: [true], differs: "training starts from the model's weights, and not from random ones"}
    precision: {to: recipes.model.dtype, choices: {null: [bf16], float32: [32]}}
    grad_clip: recipes.training.max_grad_norm
    lr_decay_iters: {only: [], differs: the learning rate reaches its minimum at the run's last step}
    optim.name: {only: [adamw]}
    optim.lr: recipes.training.learning_rate
    optim.betas: {convert: adam_betas}
    optim.weight_decay: recipes.training.weight_decay
    optim.sched.name: {to: recipes.training.schedule, choices: {cosine: [CosineAnnealing]}}
    optim.sched.warmup_steps: recipes.training.warmup_steps
    optim.sched.min_lr: {to: recipes.training.min_learning_rate_ratio, convert: ratio_to_learning_rate}
    optim.sched.constant_steps: {only: [0]}
    data.use_synthetic_data: {only: [false], instead: give the data in recipes.data.train}
    peft.peft_scheme|peft.peft_type: {to: tuning, values: {null: full, qlora_4bit: qlora}}
    peft.rank: recipes.tuning.rank
    peft.alpha: recipes.tuning.alpha
    peft.dropout: recipes.tuning.dropout

  # That release's `exp_manager` is NeMo's.
  recipes.exp_manager:
    create_early_stopping_callback: {to: recipes.training.early_stopping_patience, convert: early_stopping_switch}
  recipes.exp_manager.early_stopping_callback_params:
    patience: {to: recipes.training.early_stopping_patience, convert: early_stopping_patience}
    min_delta: recipes.training.early_stopping_threshold
    monitor: recipes.exp_manager.best_metric
    mode: {to: recipes.exp_manager.greater_is_better, values: {max: true, min: false}}
  recipes.exp_manager.checkpoint_callback_params:
    monitor|mode: {convert: checkpoint_monitor, see: recipes.exp_manager.best_metric}

  # transformers' names for early stopping, beside the other training arguments of an LLMFT or a verl recipe.
  recipes.training_config.training_args|recipes.training_config.trainer:
    early_stopping_patience: {to: recipes.training.early_stopping_patience, values: {0: null, -1: null}}
    early_stopping_threshold: recipes.training.early_stopping_threshold
    load_best_model_at_end: recipes.exp_manager.keep_best
    metric_for_best_model: recipes.exp_manager.best_metric
    greater_is_better: recipes.exp_manager.greater_is_better

  # LLMFT recipes.
  recipes.training_config:
    force_rerun: {unused: "a change starts a new run, and so does fresh=true"}
    mlflow.tracking_uri: recipes.exp_manager.mlflow
    mlflow.run_id: recipes.exp_manager.mlflow_run_id
  recipes.training_config.datasets:
    train_data.file_path: recipes.data.train
    train_data.limit: recipes.data.limit
    val_data.file_path: recipes.data.val
    val_data.limit: {unused: all_of_val}
    train_data.name|val_data.name: {unused: label}
    train_val_split_ratio: {to: recipes.data.val_fraction, convert: val_fraction}
    train_val_split_seed: {only: [42], instead: "set recipes.run.seed, which also decides the split"}
    data_dir: {only: [], instead: give the whole path in recipes.data.train}
    save_intermediate_processing_steps: {unused: data}
  recipes.training_config.datasets.preprocessor_cfgs*:
    type:
      only: [ApplyChatTemplate, DropColumns, SelectColumns, Seq2SeqTokensProcessor, SequenceLengthFilter,
        TokenizeSampleDPO, TrainingPOSampleConverter, TrainingSFTSampleConverter]
      instead: prepare the data before the job
    column_names|selected_columns|tokens_labels|add_special_tokens: {unused: data}
    chat_template_name: {only: [], differs: &template "the model's own template is used, or recipes.model.chat_template"}
    enable_thinking: {only: [false], instead: "put the reasoning in the data, where it is kept"}
    ignore_prompt_labels: {only: [true], instead: technique=pretrain puts the loss on every token}
    max_seq_length|max_prompt_length|max_completion_length: {only: [], differs: only recipes.data.max_length applies}
    prompt_key: &prompt {to: recipes.data.columns.prompt, values: {prompt: null}}
    key_map.chosen|key_map.pst_completion: &chosen {to: recipes.data.columns.chosen, values: {chosen: null}}
    key_map.rejected|key_map.neg_completion: &rejected {to: recipes.data.columns.rejected, values: {rejected: null}}
  recipes.training_config.model_config:
    model_name_or_path: recipes.model.name_or_path
    model_save_name: {unused: label}
    apply_chat_template|chat_template_key: {unused: template}
    attn_implementation|device_map: {unused: parallelism}
    generation_cfg.*: {unused: generation}
    lora_checkpoint_file_path: {only: [], instead: "export that run, and give its merged/ folder as the model"}
    multimodal: {values: {false: null}, unused: images}
    peft_config: {to: tuning, values: {null: full}}
  recipes.training_config.model_config.peft_config:
    peft_type: tuning
    use_dora: {to: tuning, values: {true: dora, false: null}}
    r: recipes.tuning.rank
    lora_alpha: recipes.tuning.alpha
    lora_dropout: recipes.tuning.dropout
    target_modules: recipes.tuning.target_modules
    bias: {only: [none], instead: use tuning=full to train biases}
    task_type: {only: [CAUSAL_LM]}
    exclude_modules: {only: ["*.router"], instead: name the layers to adapt in recipes.tuning.target_modules}
    target_parameters: {only: ["*experts.*"], instead: name the layers to adapt in recipes.tuning.target_modules}
  recipes.training_config.training_args:
    trainer_type: technique
    pretrain_mode: {only: [false], instead: use technique=pretrain}
    training_dir: recipes.exp_manager.exp_dir
    seed: recipes.run.seed
    max_len: recipes.data.max_length
    max_samples: {to: recipes.data.limit, values: {100000000: null}}
    max_epochs: recipes.training.epochs
    train_batch_size: recipes.training.global_batch_size
    learning_rate: recipes.training.learning_rate
    lr_scheduler: recipes.training.schedule
    lr_warmup_ratio: recipes.training.warmup_ratio
    adam_betas: {convert: adam_betas}
    weight_decay: recipes.training.weight_decay
    l2: {to: recipes.training.weight_decay, values: {0: null}}
    gradient_clipping: {to: recipes.training.max_grad_norm, convert: switch}
    gradient_clipping_threshold|max_norm: {to: recipes.training.max_grad_norm, values: {1: null}, convert: switched_value}
    gradient_checkpointing: recipes.training.activation_checkpointing
    eval_steps: {to: recipes.training.val_steps, values: {0: null, -1: null}}
    save_steps: {to: recipes.exp_manager.save_steps, values: {-1: 0}}
    max_ckpt_num: recipes.exp_manager.keep_checkpoints
    merge_weights: recipes.exp_manager.merge
    aux_loss_coef: {only: [0], instead: recipes.training.router_aux_loss=true uses the model's own weight}
    resume_checkpoint_path: &resume {only: [], instead: run the same command again to continue a run}
    load_checkpoint|override_training_dir: {unused: resuming}
    disable_ds_ckpt|save_hf_ckpt|max_ckpt_mem: {unused: checkpoints}
    logging_steps|log_gpu_memory|log_run_time: {unused: tracking}
    use_wandb: {unused: tracking, see: recipes.exp_manager.wandb}
    use_tensorboard: {to: recipes.exp_manager.tensorboard, values: {logs: true}}
    micro_train_batch_size|packing_samples|uneven_batch.*|grad_accum_dtype|ref_offload: {unused: parallelism}
    ring_attn_size|ulysses_sequence_parallel_size: *context_parallel
    ring_head_stride|*_use_reentrant: {unused: parallelism}
    disable_fast_tokenizer: {unused: data}
    trainer_callbacks*._target_: {only: [metering_callback.MeteringCallback], instead: use recipes.training.callbacks}
    trainer_callbacks*.output_path: {unused: own_code}
    beta: recipes.technique.beta
    loss_type: {to: recipes.technique.loss, only: [sigmoid]}
    label_smoothing: {to: recipes.technique.label_smoothing, only: [0]}
    nll_loss_coef: {to: recipes.technique.sft_weight, only: [0]}
    reference_free: {only: [false]}
    sampling_method: {only: [mc]}
    M: {only: [1]}
  recipes.training_config.training_args.strategy.fsdp_config:
    sharding_strategy: {to: recipes.trainer.strategy, values: {FULL_SHARD: fsdp, HYBRID_SHARD: hsdp, NO_SHARD: ddp}}
    cpu_offload: recipes.training.cpu_offload
    activation_checkpointing: recipes.training.activation_checkpointing
    auto_wrap_policy|*_prefetch|cpu_ram_efficient_loading|sync_module_states|use_orig_params: {unused: parallelism}
    state_dict_type: {unused: checkpoints}

  # verl recipes, for its versions 0.5 and 0.7. The first pattern that matches a key applies.
  recipes.training_config.data:
    train_files: recipes.data.train
    val_files: recipes.data.val
    train_max_samples: {to: recipes.data.limit, values: {-1: null}}
    val_max_samples|val_batch_size|validation_shuffle: {unused: all_of_val}
    train_batch_size: recipes.training.global_batch_size
    train_val_split_ratio: {to: recipes.data.val_fraction, convert: val_fraction}
    shuffle: recipes.training.shuffle
    seed|split_seed: &seed {to: recipes.run.seed, convert: one_of_several}
    max_length: recipes.data.max_length
    max_prompt_length: &prompt_length {to: recipes.data.max_length, convert: plus_max_new_tokens}
    max_response_length: &response_length {to: recipes.technique.max_new_tokens, convert: one_of_several}
    truncation: {only: [right, error], differs: "an overlong conversation loses its end, and an overlong prompt is dropped"}
    filter_overlong_prompts: {only: [true], differs: a prompt that fills recipes.data.max_length is dropped}
    apply_chat_template_kwargs.*|chat_template_kwargs.*: {to: recipes.model.chat_template_kwargs, convert: template_variable}
    tokenizer: {convert: same_as_the_model}
    prompt_key: *prompt
    chosen_key: *chosen
    rejected_key: *rejected
    messages_key: {to: recipes.data.columns.messages, values: {messages: null}}
    chat_template_key: {only: [], differs: *template}
    train_dataset_name|val_dataset_name: {unused: label}
    tools_key: {only: [tools], instead: name the column `tools`}
    reward_fn_key: {only: [data_source], instead: choose the rewards with recipes.technique.rewards}
    image_key: {to: recipes.data.columns.images, values: {images: null}}
    video_key: {only: [images, videos], instead: "train on text and images, since video is not supported"}
    image_patch_size|return_multi_modal_inputs: {unused: images}
    custom_cls.*|datagen.*|sampler.*: {only: [], instead: prepare the data before the job}
    tool_config_path: &tools {only: [false], instead: use technique=mtrl}
    micro_batch_size*|max_token_len_per_gpu|use_dynamic_bsz|pad_mode|use_shm|*_workers: {unused: parallelism}
    return_*|auto_convert_format|ignore_input_ids_mismatch|remove_invalid_samples: {unused: data}
    trust_remote_code: &remote_code {unused: "transformers' own code runs, unless recipes.model.trust_remote_code is set"}
  recipes.training_config.trainer:
    default_local_dir: recipes.exp_manager.exp_dir
    nnodes: recipes.trainer.num_nodes
    n_gpus_per_node: recipes.trainer.devices
    total_epochs: recipes.training.epochs
    total_training_steps: {to: recipes.training.max_steps, values: {-1: null}}
    seed: *seed
    beta: recipes.technique.beta
    loss_type: recipes.technique.loss
    label_smoothing: recipes.technique.label_smoothing
    reference_free|val_only|use_custom_rollouts: {only: [false]}
    save_freq: {to: recipes.exp_manager.save_steps, values: {after_each_epoch: 0, -1: 0}}
    test_freq: {to: recipes.training.val_steps, values: {after_each_epoch: null, -1: null}}
    val_before_train: recipes.training.val_at_start
    max_ckpt_to_keep|max_actor_ckpt_to_keep: recipes.exp_manager.keep_checkpoints
    early_stopping.enable: {to: recipes.training.early_stopping_patience, convert: early_stopping_switch}
    early_stopping.patience: {to: recipes.training.early_stopping_patience, convert: early_stopping_patience}
    early_stopping.min_delta: recipes.training.early_stopping_threshold
    merge_lora_on_final_save: recipes.exp_manager.merge
    resume_from_path: *resume
    resume_mode: {unused: resuming}
    project_name|experiment_name: {unused: label}
    logger|logging_steps|log_val_generations|rollout_data_dir|validation_data_dir: {unused: tracking}
    default_hdfs_dir|del_local_ckpt_after_load|esi_redundant_time: {unused: checkpoints}
    critic_warmup|max_critic_ckpt_to_keep: {unused: no_critic}
    custom_rollout.*: {unused: switched_off}
    balance_batch|device|training_mode: {unused: parallelism}
    profile_*|npu_profile.*|*_nsight_options.*|ray_*|use_legacy_worker_impl: {unused: own_code}
  recipes.training_config.model|recipes.training_config.actor_rollout_ref.model:
    path: recipes.model.name_or_path
    tokenizer_path|hf_config_path: {convert: same_as_the_model}
    custom_chat_template: recipes.model.chat_template
    trust_remote_code: *remote_code
    lora_rank|lora.rank: {convert: rank_or_full}
    lora_alpha|lora.alpha: recipes.tuning.alpha
    lora_dropout|lora.dropout: recipes.tuning.dropout
    lora_adapter_path|lora.adapter_path: recipes.model.adapter
    target_modules: {to: recipes.tuning.target_modules, convert: target_modules}
    target_parameters: {to: recipes.tuning.target_modules, convert: target_parameters}
    exclude_modules|lora.exclude_modules: {convert: exclude_modules}
    generation_cfg.*: {unused: generation}
    lora.target_modules: {convert: megatron_target_modules}
    lora.type: {to: tuning, choices: {null: [lora], dora: [dora]}}
    lora.lora_A_init_method: {only: [kaiming], differs: adapters are initialized as in PEFT}
    lora.lora_B_init_method|lora.dropout_position|lora.freeze_language_model: {only: [zero, pre, true]}
    lora.freeze_vision_*: {unused: vision, see: recipes.tuning.train_vision}
    lora.a2a_experimental|lora.dtype|lora.merge: {unused: parallelism}
    mtp.enable_train: {only: [false], differs: there is no multi-token prediction loss}
    mtp.*: {unused: generation}
    attn_implementation|override_config.*_implementation: {unused: parallelism}
    override_config.moe_config.freeze_moe_router: {only: [false]}
    override_config.*: {only: [], differs: the model's config.json is used as it is}
    patch_full_model: {only: [false], differs: the model is used as it is}
    is_saving_checkpoint_in_lora: {unused: checkpoints}
    external_lib|patched_model_path: {unused: own_code}
    enable_activation_offload: *activation_offload
    tiled_mlp.enabled: {to: recipes.training.tiled_mlp, convert: on_or_auto}
    enable_gradient_checkpointing|fused_kernel_options.*|tiled_mlp.*: {unused: parallelism}
    use_fused_kernels|use_liger|use_remove_padding|use_shm: {unused: parallelism}
  recipes.training_config.optim|recipes.training_config.actor_rollout_ref.actor.optim:
    optimizer: {to: recipes.training.optimizer, choices: {adamw: [adamw, adam], adamw_8bit: [adamw8bit, _adamw8bit]}}
    lr: recipes.training.learning_rate
    lr_scheduler_type|warmup_style|lr_decay_style: recipes.training.schedule
    lr_warmup_steps: {to: recipes.training.warmup_steps, values: {-1: null}}
    lr_warmup_steps_ratio: recipes.training.warmup_ratio
    min_lr_ratio: recipes.training.min_learning_rate_ratio
    min_lr: {to: recipes.training.min_learning_rate_ratio, convert: ratio_to_learning_rate}
    betas: {convert: adam_betas}
    override_optimizer_config.adam_beta1: recipes.training.adam_beta1
    override_optimizer_config.adam_beta2: recipes.training.adam_beta2
    gradient_clipping: {to: recipes.training.max_grad_norm, values: {true: null, false: 0}}
    eps|override_optimizer_config.eps: recipes.training.adam_epsilon
    weight_decay: recipes.training.weight_decay
    clip_grad: &clip {to: recipes.training.max_grad_norm, convert: one_of_several}
    total_training_steps|lr_decay_steps: {only: [-1], instead: set recipes.training.max_steps}
    num_cycles: {only: [0.5]}
    lr_warmup_init: {only: [0]}
    weight_decay_incr_style: {only: [constant]}
    lr_wsd_*: {unused: switched_off}
    optimizer_impl|use_checkpoint_opt_param_scheduler: {unused: own_code}
    override_optimizer_config.use_precision_aware_optimizer|override_optimizer_config.*offload*: {unused: parallelism}
    override_optimizer_config.overlap_*: {unused: parallelism}
    override_optimizer_config.*: {only: []}
  recipes.training_config.engine|recipes.*.actor.fsdp_config|recipes.*.actor.megatron:
    seed: *seed
    dtype: {to: recipes.model.dtype, choices: {null: [bfloat16, bf16], float32: [float32, fp32]}}
    override_transformer_config.moe_aux_loss_coeff:
      only: [0]
      differs: there is no load-balancing loss, unless recipes.training.router_aux_loss is set
    override_transformer_config.moe_router_bias_update_rate: {only: [0], differs: the router's bias stays as it is}
    override_transformer_config.moe_z_loss_coeff: {only: [0], differs: the router has no z-loss}
    override_transformer_config.*_dropout: {only: [0], differs: the model's own layers have no dropout}
    override_transformer_config.fp8: {only: [false], differs: training is in recipes.model.dtype}
    router_replay.mode: &replay {only: [disabled], differs: the experts are chosen again in the training pass}
    ulysses_sequence_parallel_size|context_parallel_size: *context_parallel
    "*": {unused: parallelism}
  recipes.training_config.actor_rollout_ref.actor:
    clip_ratio|clip_ratio_low: recipes.technique.clip_low
    clip_ratio_high: recipes.technique.clip_high
    clip_ratio_c: {unused: "with one update per batch, no probability ratio is clipped"}
    use_kl_loss: {to: recipes.technique.beta, convert: switch}
    kl_loss_coef: {to: recipes.technique.beta, convert: switched_value}
    kl_loss_type: {only: [low_var_kl, k3]}
    loss_agg_mode:
      to: recipes.technique.loss
      choices: {dapo: [token-mean], grpo: [seq-mean-token-mean], dr_grpo: [seq-mean-token-sum-norm]}
    policy_loss.loss_mode: {only: [vanilla]}
    loss_scale_factor: {only: []}
    entropy_coeff: {only: [0]}
    entropy_advantage: {only: [false]}
    policy_loss.*|entropy_advantage_*|tau_*: {unused: switched_off}
    grad_clip: *clip
    ppo_epochs: recipes.technique.updates_per_step
    ppo_mini_batch_size: {only: [], differs: "each update uses the whole batch, recipes.training.global_batch_size"}
    shuffle|data_loader_seed: {unused: each update uses the whole batch}
    router_replay.mode: *replay
    freeze_vision_tower: {unused: vision, see: recipes.tuning.train_vision}
    calculate_entropy: {unused: tracking}
    checkpoint.*: {unused: checkpoints}
    profiler.*|router_replay.*|rollout_n|load_weight: {unused: own_code}
    ulysses_sequence_parallel_size: *context_parallel
    ppo_micro_batch_size*|ppo_max_token_len_per_gpu|strategy: {unused: parallelism}
    entropy_checkpointing|entropy_from_logits_with_chunking: {unused: parallelism}
    use_dynamic_bsz|use_fused_kernels|use_remove_padding|use_torch_compile: {unused: parallelism}
  recipes.training_config.actor_rollout_ref.rollout:
    "n": recipes.technique.group_size
    temperature: recipes.technique.temperature
    top_p: recipes.technique.top_p
    top_k: {to: recipes.technique.top_k, values: {-1: 0}}
    prompt_length: *prompt_length
    response_length: *response_length
    do_sample: {only: [true]}
    ignore_eos|skip_rollout: {only: [false]}
    over_sample_rate: {only: [0]}
    repetition_penalty: {only: [1]}
    quantization|quantization_config_file: {only: [], differs: generation uses the training weights}
    multi_turn.enable: *tools
    agent.default_agent_loop: {only: [single_turn_agent], instead: use technique=mtrl}
    multi_turn.*|agent.*: {unused: switched_off}
    val_kwargs.*: {unused: validation decodes greedily}
    profiler.*|prometheus.*|trace.*|disable_log_stats|skip_dump_dir: {unused: own_code}
    name: {to: recipes.technique.vllm, choices: {none: [hf], auto: ["*"]}}
    tensor_model_parallel_size: recipes.technique.vllm_tensor_parallel
    gpu_memory_utilization: {to: recipes.technique.vllm_memory_share, values: {1: auto}}
    free_cache_engine: recipes.technique.vllm_sleep
    mode|dtype|load_format|engine_kwargs.*|layer_name_map.*|max_*|enable_*|*_parallel_size: {unused: rollouts}
    enforce_eager|cudagraph_capture_sizes|layered_summon: {unused: rollouts}
    merge_lora_for_inference|multi_stage_wake_up|skip_tokenizer_init|update_weights_*: {unused: rollouts}
    log_prob_*|logprobs_mode|calculate_log_probs|limit_images: {unused: rollouts}
  recipes.training_config.actor_rollout_ref:
    ref.model.path: {only: [], instead: start from that model}
    ref.*|hybrid_engine|nccl_timeout: {unused: parallelism}
    profiler.*: {unused: own_code}
  recipes.training_config.algorithm:
    adv_estimator: {only: [grpo]}
    norm_adv_by_std_in_grpo: {to: recipes.technique.scale_rewards, convert: scale_rewards}
    use_kl_in_reward: {only: [false], instead: put the KL penalty in the loss with recipes.technique.beta}
    use_pf_ppo|rollout_correction.bypass_mode: {only: [false]}
    rollout_correction.rollout_is: {to: recipes.technique.importance_correction, values: {null: auto}, convert: rollout_is}
    rollout_correction.rollout_is_threshold: {convert: rollout_is_threshold, see: recipes.technique.importance_cap}
    rollout_correction.rollout_is_batch_normalize: {only: [false], differs: the importance weights are not normalized}
    rollout_correction.rollout_rs|rollout_correction.rollout_token_veto_threshold:
      only: []
      differs: only the mask modes of recipes.technique.importance_correction reject samples
    gamma|lam: {unused: no_critic}
    kl_ctrl.*|kl_penalty|pf_ppo.*|rollout_correction.*: {unused: switched_off}
  recipes.training_config.reward_model.reward_kwargs:
    reward_fn_name: {only: [llmj]}
    kwargs.model_id: recipes.technique.judge.model
    kwargs.llmj_prompt_template_path: {to: recipes.technique.judge.rubric, convert: judge_prompt}
    kwargs.num_retries: recipes.technique.judge.retries
    kwargs.max_workers: recipes.technique.judge.concurrency
    kwargs.range: {only: [0, 1, "[[]0*,*1*]"], differs: the judge's reward is between 0 and 1}
    kwargs.aws_region_name|kwargs.service_tier: {unused: "the judge is called in the job's region, at the default tier"}
    kwargs.sampling_params.max_completion_tokens: recipes.technique.judge.max_tokens
    kwargs.sampling_params.temperature: {only: [0], differs: the judge's temperature is not changed}
    kwargs.sampling_params.reasoning_effort: {only: [], differs: the judge reasons as it does by default}
    kwargs.sampling_params.top_p: {unused: the judge does not sample}
    "*": {only: [], differs: rewards take no arguments}
  recipes.training_config.custom_reward_function:
    name: {to: recipes.technique.rewards, convert: reward_name, values: {prime_math: math}}
    path: {convert: reward_file}
    lambda_arn: recipes.technique.rewards
  recipes.training_config.distillation:  # verl's losses use the teacher's top tokens, or the sampled one.
    enabled: {only: [false], instead: use technique=distill with recipes.technique.teacher and .on_policy=true}
    "*": {unused: distillation is not enabled}
  recipes.training_config.critic:
    enable: {only: [false]}
    "*": {unused: no_critic}
  recipes.training_config.reward_model:
    enable: {only: [false], instead: use technique=rlaif with recipes.technique.judge.reward_model}
    reward_manager: {only: [naive, batch, prime], differs: the rewards are used as they are}
    overlong_buffer.enable: {only: [false], differs: long answers get no penalty}
    sandbox_fusion.url|reward_loop_module_path: &own_reward {only: [], instead: name your code in recipes.technique.rewards}
    "*": {unused: no_critic}
  recipes.training_config.reward_manager:
    module.path: *own_reward
    "*": {unused: own_code}
  recipes.training_config.trainer_callbacks*:
    _target_:
      only: [metering_callback.MeteringCallback, verl.utils.device.set_expandable_segments]
      instead: use recipes.training.callbacks
    output_path|enable: {unused: own_code}
  recipes.training_config.checkpoint:
    "*": {unused: checkpoints}
  recipes.training_config.profiler|recipes.training_config.global_profiler|recipes.training_config.transfer_queue:
    "*": {unused: own_code}
  recipes.training_config.ray_init|recipes.training_config.ray_kwargs:
    "*": {unused: own_code}
  recipes.training_config*:
    _target_: {unused: own_code}
