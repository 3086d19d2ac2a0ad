"""TRL on the pictures, tokens, order and starting adapters of a Hyperlaunch job: `python -m ... JSON OVERRIDES...`.

The job's saved adapter gives it the processor's settings and the layers to adapt. The tower is frozen on both sides.
"""

import json
import sys
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForImageTextToText, AutoProcessor
from trl import SFTConfig, SFTTrainer

from benchmarks.speed.clock import Clock
from benchmarks.speed.trl_peer import use_our_initial_adapters
from launcher.api import load
from launcher.data.examples import TokenSequence
from launcher.data.images.store import load_image
from launcher.data.prepare import prepare


def _row(sequence: TokenSequence, processor: Any) -> dict[str, Any]:
    """Return an example as texts, from which TRL's collator makes the same tokens."""
    (span,) = sequence.images
    ids, answer = sequence.ids.tolist(), int(sequence.loss_mask.argmax())
    decode = processor.tokenizer.decode
    prompt = decode(ids[: span.start]) + processor.image_token + decode(ids[span.stop : answer])
    return {"prompt": prompt, "completion": decode(ids[answer:]), "images": [load_image(span.digest)]}


def main() -> None:
    own, config = json.loads(sys.argv[1]), load(sys.argv[2:])
    recipe, train = config.recipes, prepare(config).train
    sequences = [train[index].sequences[0] for index in range(len(train))]
    processor = AutoProcessor.from_pretrained(own["adapter"])
    dtype = getattr(torch, recipe.model.dtype)
    model = AutoModelForImageTextToText.from_pretrained(recipe.model.name_or_path, dtype=dtype, use_kernels=False)
    lora = LoraConfig.from_pretrained(own["adapter"])
    lora.inference_mode = False
    arguments = SFTConfig(
        config.base_results_dir,
        per_device_train_batch_size=own["micro_batch"],
        gradient_accumulation_steps=recipe.training.global_batch_size // own["micro_batch"],
        num_train_epochs=recipe.training.epochs,
        learning_rate=recipe.training.learning_rate,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_length=None,
        activation_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        bf16=dtype == torch.bfloat16,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([_row(sequence, processor) for sequence in sequences])
    trainer = SFTTrainer(
        model, arguments, train_dataset=rows, processing_class=processor, peft_config=lora, callbacks=[Clock()]
    )
    if trainer.data_collator([rows[0]])["input_ids"][0].tolist() != sequences[0].ids.tolist():
        sys.exit("TRL's tokens differ from Hyperlaunch's, so the comparison would not be fair.")
    use_our_initial_adapters(trainer.model, recipe.run.seed)
    trainer.train()


if __name__ == "__main__":
    main()
