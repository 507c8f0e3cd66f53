"""Fine-tunes a pretrained model from Hugging Face to classify texts, on any number of workers.

    python examples/fine_tuning/fine_tune.py reviews.txt --save model
    psvar run -n 4 examples/fine_tuning/fine_tune.py reviews.txt --checkpoints run1 --save model

Each line of the file is a label and a text, as fastText has them: `__label__pos a fine film`.
The workers split every batch and average their gradients, so they train as one process would.
It needs the extras [examples] and [torch], and the package transformers.
"""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # For common.py.

import common
import torch
import transformers
from labelled_file import read_labelled

import psvar.torch

WARM_UP_SHARE = 0.1


def main(args: argparse.Namespace) -> None:
    def read() -> tuple[list[str], list[str], common.Array, common.Array]:
        if args.save and args.save.is_file():
            raise common.InputError(f"--save {args.save} is a file. Name a folder.")
        labels, texts = read_labelled(args.texts, args.encoding)
        return labels, texts, *common.split(len(texts), args.held_out, args.seed)

    labels, texts, training, held_out = common.prepare(read, [args.texts], None)
    me, workers, device = psvar.worker_id(), psvar.num_workers(), psvar.torch.device()
    numbers = {name: number for number, name in enumerate(sorted(set(labels)))}
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    torch.manual_seed(args.seed)  # All workers start with the same classifier,
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        args.model, label2id=numbers, id2label=dict(enumerate(numbers))
    ).to(device)
    torch.manual_seed(args.seed + 1 + me)  # but each drops out other units.

    def outputs(batch: common.Array) -> tuple[torch.Tensor, torch.Tensor]:
        """The scores, and the right answers."""
        tokens = tokenizer(
            [texts[i] for i in batch], padding=True, truncation=True, return_tensors="pt"
        )
        answers = torch.tensor([numbers[labels[i]] for i in batch], device=device)
        return model(**tokens.to(device)).logits, answers

    loop = common.Training(len(training), args.batch, args)
    total = len(loop.batches)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimizer, round(WARM_UP_SHARE * total), total
    )
    state = {"model": model, "optimizer": optimizer, "schedule": schedule}

    model.train()
    for _, rows in loop.steps(state=state):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(*outputs(training[rows]))
        loss.backward()
        loop.add(loss.item() * len(rows), len(rows))
        psvar.torch.average_gradients(model, weight=len(rows))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    model.eval()
    mine, hits = held_out[me::workers], 0
    with torch.no_grad():
        for start in range(0, len(mine), args.batch):
            scores, answers = outputs(mine[start : start + args.batch])
            hits += int((scores.argmax(dim=1) == answers).sum())
    accuracy = psvar.allreduce(hits) / len(held_out)
    if me == 0:
        print(f"held-out accuracy {accuracy:.1%} with {workers} workers")
        if args.save:
            model.save_pretrained(args.save)
            tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    parser = common.parser_for(__doc__.splitlines()[0], epochs=5, batch=16, held_out=0.2)
    add = parser.add_argument
    add("texts", type=Path, help="a file with a label and a text on each line")
    add("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name, or a folder")
    add("--lr", type=common.positive, default=2e-4, help="AdamW's highest learning rate")
    args = parser.parse_args()
    psvar.run(lambda: main(args))
