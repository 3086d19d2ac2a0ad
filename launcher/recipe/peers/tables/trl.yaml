# The names of TRL, PEFT and common scripts. Their files are not read, so these only give hints on the command line.
name: TRL

keys:
  "":
    lr: recipes.training.learning_rate
    max_epochs|n_epochs: recipes.training.epochs
    train_batch_size|generation_batch_size: recipes.training.global_batch_size
    max_seq_length|max_seq_len|seq_length|seq_len|max_len|model_max_length|block_size: recipes.data.max_length
    dataset_name|train_dataset|train_file: recipes.data.train
    validation_file: recipes.data.val
    dataset_text_field: recipes.data.columns.text
    model_name|model_id: recipes.model.name_or_path
    torch_dtype: recipes.model.dtype
    chat_template_path: recipes.model.chat_template
    use_peft|peft_config: tuning
    r: recipes.tuning.rank
    nodes|nnodes: recipes.trainer.num_nodes
    nproc_per_node|num_gpus: recipes.trainer.devices
    cp_size|sp_size|ulysses_sequence_parallel_size: recipes.trainer.context_parallel
    loss_type: recipes.technique.loss
    teacher_model|teacher_model_name_or_path: recipes.technique.teacher
    teacher_model_revision: recipes.technique.teacher_revision
    lmbda: recipes.technique.on_policy
    reward_funcs: recipes.technique.rewards
    num_generations: recipes.technique.group_size
    max_completion_length: recipes.technique.max_new_tokens
    num_iterations: recipes.technique.updates_per_step
    epsilon_high: recipes.technique.clip_high
    use_vllm|vllm_mode: recipes.technique.vllm
    vllm_gpu_memory_utilization: recipes.technique.vllm_memory_share
    vllm_tensor_parallel_size: recipes.technique.vllm_tensor_parallel
    vllm_enable_sleep_mode: recipes.technique.vllm_sleep
    vllm_server_base_url|vllm_server_host|vllm_server_port: recipes.technique.vllm_url
    vllm_max_model_length: recipes.data.max_length
    vllm_importance_sampling_correction|vllm_importance_sampling_mode: recipes.technique.importance_correction
    vllm_importance_sampling_cap|vllm_importance_sampling_clip_max: recipes.technique.importance_cap
    vllm_importance_sampling_clip_min: {only: [], instead: "remove it, since importance weights have no lower bound here"}
    ds3_gather_for_generation: recipes.technique.gather
    assistant_only_loss|completion_only_loss: {unused: only the assistant's turns are trained}
    padding_free: {unused: parallelism}
