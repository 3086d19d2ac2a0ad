"""Tiny random models, and data for them."""

import random

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,
}


def byte_tokenizer():
    """One token for each byte, and three special ones."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = {token: index for index, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    core = Tokenizer(models.BPE(vocabulary, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(special)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<|endoftext|>", chat_template=CHAT_TEMPLATE
    )


def save_tiny_model(folder, model_type="llama", **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = byte_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "eos_token_id": 2, "bos_token_id": 1, "pad_token_id": 0}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **(LLAMA | tokens | settings)))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def chats(count, seed=0):
    """Conversations of uneven length; every third has two rounds."""
    generator = random.Random(seed)
    records = []
    for index in range(count):
        messages = []
        for _ in range(2 if index % 3 == 0 else 1):
            terms = [generator.randrange(100) for _ in range(generator.randint(2, 9))]
            messages.append({"role": "user", "content": "+".join(map(str, terms))})
            messages.append({"role": "assistant", "content": f"It is {sum(terms)}" + "!" * generator.randrange(12)})
        records.append({"messages": messages})
    return records
