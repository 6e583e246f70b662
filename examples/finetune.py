"""Fine-tune a pretrained Hugging Face language model on a text file, in full or with LoRA.

    python examples/finetune.py
    python examples/finetune.py --lora 8 --lr 2e-3 --folder runs/lora
    torchrun --standalone --nproc-per-node 4 examples/finetune.py --text book.txt --steps 2000 --length 512

The defaults are sized for a CPU. The result is in FOLDER/model, for `from_pretrained`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    get_linear_schedule_with_warmup,
)

import steadyloop as sl

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--folder", default="runs/finetune")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--text", type=Path, help="paragraphs between blank lines; by default Python's own help")
parser.add_argument("--lora", type=int, default=0, help="the adapters' rank, or 0 to train all weights")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--batch-size", type=int, default=4)
parser.add_argument("--micro-batch", type=int, help="the most paragraphs in one pass")
parser.add_argument("--length", type=int, default=24, help="the most tokens of a paragraph")
parser.add_argument("--held-out", type=int, default=16, help="paragraphs for validation")
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()


def token_loss(model, batch):
    """The model's loss is a mean over the predicted tokens, so batches must be weighted by their number."""
    tokens = (batch["labels"][:, 1:] != -100).sum()
    return sl.Mean(model(**batch).loss * tokens, tokens)


def score(model, batch):
    return {"loss": token_loss(model, batch)}


with sl.Run(args.folder, config=args) as run:
    with run.main_first():  # One rank downloads, and the others find it in the cache.
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model).train()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    text = args.text.read_text(encoding="utf-8") if args.text else "\n\n".join(topics.values())
    # Each paragraph once, or its copy might be held out.
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in text.split("\n\n") if len(part.split()) > 1)
    data = Dataset.from_dict({"text": list(paragraphs)})
    data = data.map(
        lambda rows: tokenizer(rows["text"], truncation=True, max_length=args.length),
        batched=True,
        remove_columns=["text"],
    ).train_test_split(test_size=args.held_out, seed=0)
    collator = DataCollatorForLanguageModeling(tokenizer, mlm=False)
    train = DataLoader(data["train"], args.batch_size, shuffle=True, collate_fn=collator)
    valid = DataLoader(data["test"], args.batch_size, collate_fn=collator)

    if args.lora:
        model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=args.lora, lora_dropout=0.05))
    model = run.parallel(model)
    opt = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=args.lr, fused=True)
    scheduler = get_linear_schedule_with_warmup(opt, args.steps // 10, args.steps)
    stepper = sl.Stepper(model, opt, micro_batch=args.micro_batch, clip=1.0, scheduler=scheduler)
    # With LoRA, `trainable` keeps the frozen pretrained weights out of the checkpoints.
    run.track(model=sl.trainable(model), opt=opt, scheduler=scheduler, stepper=stepper)

    before = run.evaluate(model, valid, score)
    for batch in run.batches(train, steps=args.steps):
        run.log(loss=stepper(lambda piece: token_loss(model, piece), batch))
    after = run.evaluate(model, valid, score)
    run.print(f"Validation loss per token: {before['loss']:.3f} before, {after['loss']:.3f} after.")

# After the block, since merging changes the model, and the run's last checkpoint should keep the adapters.
if run.is_main:
    model = sl.unwrap(model)
    (model.merge_and_unload() if args.lora else model).save_pretrained(run.folder / "model")
    tokenizer.save_pretrained(run.folder / "model")
