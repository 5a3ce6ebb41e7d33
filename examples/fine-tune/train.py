"""Fine-tunes a text classifier with LoRA and transformers' Trainer, and resumes from its newest whole checkpoint."""

import argparse
import shutil
import sys
from pathlib import Path

import tickets
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
parser.add_argument("--model", required=True)
parser.add_argument("--steps", type=int, required=True)
options = parser.parse_args()

# A worker can be lost in the middle of a write. So all is written in `partial`, and renamed once it is whole.
partial, checkpoints, result = (options.output / name for name in ("partial", "checkpoints", "model"))
if result.exists():
    print("An earlier attempt has finished the model.")
    sys.exit()
shutil.rmtree(partial, ignore_errors=True)
checkpoints.mkdir(parents=True, exist_ok=True)


class KeepWholeCheckpoints(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        print(f"training starts after step {state.global_step}")

    def on_save(self, args, state, control, **kwargs):
        name = f"checkpoint-{state.global_step}"
        earlier = sorted(checkpoints.iterdir(), key=lambda path: int(path.name.removeprefix("checkpoint-")))
        (partial / name).rename(checkpoints / name)
        for old in earlier[:-1]:
            shutil.rmtree(old)
        print(f"step {state.global_step} saved")


def dataset(held_out):
    return [{**tokenizer(text), "label": label} for text, label in tickets.examples(held_out)]


def accuracy(found):
    return {"accuracy": (found.predictions.argmax(-1) == found.label_ids).mean()}


set_seed(0)
tokenizer = AutoTokenizer.from_pretrained(options.model)
base = AutoModelForSequenceClassification.from_pretrained(options.model, id2label=dict(enumerate(tickets.LABELS)))
# Only the adapter and the classifier are trained, so a checkpoint takes a few megabytes.
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8))
arguments = TrainingArguments(
    output_dir=str(partial),
    max_steps=options.steps,
    per_device_train_batch_size=16,
    learning_rate=2e-3,
    save_steps=10,
    logging_steps=10,
    disable_tqdm=True,
    dataloader_pin_memory=False,
    report_to="none",
)
trainer = Trainer(
    model,
    arguments,
    train_dataset=dataset(held_out=False),
    processing_class=tokenizer,
    compute_metrics=accuracy,
    callbacks=[KeepWholeCheckpoints()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(checkpoints))
print(f"accuracy on unseen tickets: {trainer.evaluate(dataset(held_out=True))['eval_accuracy']:.3f}")

model.merge_and_unload().save_pretrained(partial / "model")
tokenizer.save_pretrained(partial / "model")
(partial / "model").rename(result)
shutil.rmtree(partial)
shutil.rmtree(checkpoints)
