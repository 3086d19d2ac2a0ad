# Where AWS publishes Nova's images, from the SageMaker developer guide and aws/sagemaker-hyperpod-recipes.
accounts:
  us-east-1: "708977205387"
  us-west-2: "176779409107"
  ap-northeast-1: "878185805882"
  eu-central-1: "874160969292"
  eu-west-2: "470633809225"
init: init-container-repo:latest
ppo_roles: {ppo_actor_generation: "nova-fine-tune-repo:SMHP-PPO-TRT-latest"}
# By Nova's generation, the technique and the cluster.
generations:
  1:
    sft: {sm_jobs: "nova-fine-tune-repo:SM-TJ-SFT-latest", k8s: "nova-fine-tune-repo:SM-HP-SFT-latest"}
    dpo: {sm_jobs: "nova-fine-tune-repo:SM-TJ-DPO-latest", k8s: "nova-fine-tune-repo:SM-HP-DPO-latest"}
    pretrain: {k8s: "nova-fine-tune-repo:HP-CPT-latest"}
    ppo: {k8s: "nova-fine-tune-repo:SMHP-PPO-TRAIN-latest"}
    distill: {sm_jobs: "nova-distillation-repo:SM-TJ-DISTILL-LATEST"}
    evaluate: &evaluate {sm_jobs: "nova-evaluation-repo:SM-TJ-Eval-V2-latest", k8s: "nova-evaluation-repo:SM-HP-Eval-V2-latest"}
  2:
    sft: {sm_jobs: "nova-fine-tune-repo:SM-TJ-SFT-V2-latest", k8s: "nova-fine-tune-repo:SM-HP-SFT-V2-latest"}
    pretrain: {k8s: "nova-fine-tune-repo:SM-HP-CPT-V2-latest"}
    rft: {sm_jobs: "nova-fine-tune-repo:SM-TJ-RFT-V2-latest"}
    evaluate: *evaluate
