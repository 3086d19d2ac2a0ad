"""Helpers for the evaluation tests."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.support.files import read_json

KEY = "recipes.evaluation"
NEW_TOKENS = 12


def results(run):
    return read_json(run.succeeded().outputs.path / "eval.json")


def scores(run):
    return {f"{each['source']} {each['metric']}".removeprefix("data "): each for each in results(run)["scores"]}


def predictions(run, name="model"):
    return [json.loads(line) for line in (run.outputs.path / f"predictions/{name}.jsonl").read_bytes().splitlines()]


def assert_same_results(run, reference):
    ours, theirs = scores(run), scores(reference)
    assert list(ours) == list(theirs)
    for name, score in theirs.items():
        for part in ("model", "base", "difference"):
            assert ours[name][part] == pytest.approx(score[part], rel=1e-4), (name, part)
    for role in ("model", "base"):
        assert predictions(run, role) == predictions(reference, role)


class Plain:
    """transformers and PEFT, one example at a time."""

    def __init__(self, folder, adapter=None):
        self.tokenizer, self.model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter)

    def _prompt(self, question):
        return self.tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)

    def answer(self, question):
        ids = torch.tensor([self._prompt(question)["input_ids"]])
        output = self.model.generate(input_ids=ids, max_new_tokens=NEW_TOKENS, do_sample=False)
        return self.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)

    @torch.no_grad()
    def perplexity(self, records):
        total = count = 0
        for record in records:
            prompt = self._prompt(record["question"])["input_ids"]
            answer = self.tokenizer(f"{record['answer']}<|im_end|>")["input_ids"]
            labels = torch.tensor([[-100] * len(prompt) + answer])
            total += self.model(input_ids=torch.tensor([prompt + answer]), labels=labels).loss * len(answer)
            count += len(answer)
        return float(torch.exp(total / count))
