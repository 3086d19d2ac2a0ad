# AWS's evaluation tasks, as tasks of lm-evaluation-harness by strategy. The first strategy is the usual one.
# `subtasks` is present where a task has any, with those that the harness spells another way.
benchmarks:
  mmlu:
    strategies: {zs_cot: mmlu_flan_cot_zeroshot, fs_cot: mmlu_flan_cot_fewshot, zs: mmlu}
    subtasks: {}
  mmlu_pro:
    strategies: {zs_cot: mmlu_pro, fs_cot: mmlu_pro}
  bbh:
    strategies: {fs_cot: bbh_cot_fewshot, zs_cot: bbh_cot_zeroshot, zs: bbh_zeroshot}
    subtasks: {}
  gpqa:
    strategies: {zs_cot: gpqa_main_cot_zeroshot, zs: gpqa_main_zeroshot}
  math:
    strategies: {zs: hendrycks_math}
    subtasks: {counting_and_probability: counting_and_prob, number_theory: num_theory, precalculus: precalc}
  ifeval:
    strategies: {zs: ifeval}

# Its tasks on the user's data, with their metrics.
own_data:
  gen_qa: [exact_match, loose_match, f1, rouge]
  inference_only: [inference]

presets: {prime_math: math}

# Its judge's metrics, as our rubrics. Here a higher score is always the better one.
rubrics:
  chainofthought: [reasoning]
  coherence: [coherence]
  completeness: [completeness]
  correctness: [correctness]
  evaluation: [helpfulness]
  faithfulness: [faithfulness]
  faithfulnessrelevance: [faithfulness, relevance]
  followinginstructions: [instructions]
  harmfulness: [harmlessness]
  helpfulness: [helpfulness]
  professionalstyleandtone: [style]
  refusal: [willingness]
  relevance: [relevance]
  stereotyping: [fairness]
  summarization: [summary]
