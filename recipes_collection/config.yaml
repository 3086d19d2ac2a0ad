# Later entries win. Keys that no file sets take the schema's defaults (docs/keys.md).
defaults:
  - _self_
  - cluster: local
  - model: smollm2_135m_instruct
  - technique: sft
  - tuning: lora
  - site
  - recipes: demo
