"""Fine-tunes a text classifier with LoRA and transformers' Trainer, and resumes from its last checkpoint."""

import argparse
from pathlib import Path

import tickets
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output", type=Path)
parser.add_argument("--model", required=True)
parser.add_argument("--steps", type=int, required=True)
options = parser.parse_args()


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
    output_dir=str(options.output),
    max_steps=options.steps,
    per_device_train_batch_size=16,
    learning_rate=2e-3,
    save_steps=10,
    save_total_limit=2,
    logging_steps=10,
    disable_tqdm=True,
    dataloader_pin_memory=False,
    report_to="none",
)
trainer = Trainer(
    model, arguments, train_dataset=dataset(held_out=False), processing_class=tokenizer, compute_metrics=accuracy
)
# The Trainer writes its checkpoints in place. skyweb gives a later attempt only the whole ones.
checkpoint = get_last_checkpoint(options.output)
print(f"resuming from {Path(checkpoint).name}" if checkpoint else "starting from the beginning")
trainer.train(resume_from_checkpoint=checkpoint)
print(f"accuracy on unseen tickets: {trainer.evaluate(dataset(held_out=True))['eval_accuracy']:.3f}")

model.merge_and_unload().save_pretrained(options.output / "model")
tokenizer.save_pretrained(options.output / "model")
