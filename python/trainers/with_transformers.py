"""Trains, evaluates and saves with Hugging Face's Trainer on tierce."""

import sys

import torch
import torch.distributed as dist
import transformers
from common import BATCH_SIZE, INPUTS, LABELS, STEPS, Network, Samples, check, make_optimizer


def main(folder: str) -> None:
    dist.init_process_group("tierce")
    arguments = transformers.TrainingArguments(
        output_dir=folder,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        num_train_epochs=STEPS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        dataloader_pin_memory=False,
        disable_tqdm=True,
    )
    model = Network().to(arguments.device)
    trainer = transformers.Trainer(
        model, arguments, train_dataset=Samples(), optimizers=(make_optimizer(model), None)
    )
    trainer.train()
    loss = trainer.evaluate(Samples())["eval_loss"]

    check(f"Transformers {transformers.__version__}", model, arguments.device)
    torch.testing.assert_close(torch.tensor(loss), model.cpu()(INPUTS, LABELS)["loss"])
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
