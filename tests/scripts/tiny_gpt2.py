"""`make FOLDER TEXT` writes a tiny GPT-2 with tied weights. `loss FOLDER TEXT` prints a model's held-out loss."""

import sys
from pathlib import Path

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

action, folder, text = sys.argv[1], sys.argv[2], Path(sys.argv[3]).read_text()

if action == "make":
    words = ["<end>", *sorted(set(text.split()))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"n_positions": 32, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.2}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(words), bos_token_id=0, eos_token_id=0, **sizes)).save_pretrained(folder)
else:
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    assert model.lm_head.weight is model.transformer.wte.weight
    tokenizer = AutoTokenizer.from_pretrained(folder)
    held_out = Dataset.from_dict({"text": text.split("\n\n")}).train_test_split(int(sys.argv[4]), seed=0)["test"]
    losses = []
    for paragraph in held_out["text"]:  # One at a time, so with no padding and no weighting.
        ids = torch.tensor(tokenizer(paragraph)["input_ids"])
        losses += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none").tolist()
    print("loss", sum(losses) / len(losses))
