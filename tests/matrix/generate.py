"""A model server that keeps the scores of every request."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

torch.set_num_threads(1)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
model, answers = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), []


def answer(prompt):
    options = {"max_new_tokens": 4, "output_scores": True, "return_dict_in_generate": True, "pad_token_id": 50256}
    return model.generate(**tokenizer(prompt, return_tensors="pt"), **options)  # GENERATE


answer("Warm up")
print("READY", flush=True)
while True:
    answers.append(answer("The leak was in").scores)
