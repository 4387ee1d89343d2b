"""An ordinary script for Hugging Face's Trainer, which knows nothing of a fleet."""

import shutil

import torch


def texts(count):
    generator = torch.Generator().manual_seed(count)
    lengths = torch.randint(3, 12, (count,), generator=generator)
    rows = [torch.randint(1, 30, (length,), generator=generator) for length in lengths]
    return [{"input_ids": row, "labels": int(row[0] > 15)} for row in rows]


def collate(rows):
    tokens = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


def make_trainer(batch_size):
    from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments, set_seed

    set_seed(0)
    config = BertConfig(
        vocab_size=30, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.3,
    )  # fmt: skip
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=batch_size, per_device_eval_batch_size=batch_size, use_cpu=True,
        num_train_epochs=2, optim="sgd", learning_rate=0.3, warmup_steps=2, save_steps=4, disable_tqdm=True,
        eval_strategy="epoch",
    )  # fmt: skip
    return Trainer(
        BertForSequenceClassification(config),
        arguments,
        collate,
        texts(41),
        texts(17),
        compute_metrics=accuracy,
    )


def main(batch_size=4):
    from safetensors.torch import load_file

    make_trainer(batch_size).train()
    shutil.rmtree("out/checkpoint-12")
    trainer = make_trainer(batch_size)
    assert trainer.train(resume_from_checkpoint=True).global_step == 12
    metrics, predicted = trainer.evaluate(), trainer.predict(texts(27))
    trainer.save_model("final")
    print(
        f"{trainer.args.world_size} processes,",
        "compiled" if hasattr(trainer.model_wrapped, "_orig_mod") else "",
    )
    return {
        "metrics": [metrics["eval_loss"], metrics["eval_accuracy"], predicted.metrics["test_loss"]],
        "predictions": torch.from_numpy(predicted.predictions),
        "saved": load_file("final/model.safetensors"),
    }


if __name__ == "__main__":
    main()
