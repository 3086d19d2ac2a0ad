"""Overrides for the jobs that several tests plan."""

ON_THE_CLUSTER = "recipes.data.train=/fsx/data/train.jsonl"
TWO_L40S = "recipes=fine-tuning/llama/llama3_3_70b_qlora_two_l40s"


def job(model, tuning, instance_type, *more):
    return [f"model={model}", f"tuning={tuning}", f"instance_type={instance_type}", ON_THE_CLUSTER, *more]
