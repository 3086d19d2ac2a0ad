"""Imported once by the process that workers are forked from. It pays for what libraries set up on first use."""

import gc

import bitsandbytes  # noqa: F401
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import launcher.training.job  # noqa: F401
import tests.training.faults  # noqa: F401
from launcher.recipe.schema import Config
from tests.support.tiny import LLAMA

with torch.device("meta"):
    get_peft_model(AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **LLAMA)), LoraConfig())
Config.model_rebuild(force=True)
gc.freeze()
