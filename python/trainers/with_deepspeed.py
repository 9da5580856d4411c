"""Trains and saves with DeepSpeed on tierce, without ZeRO and at each of its stages."""

import sys

import deepspeed  # type: ignore[import-untyped]
import torch.distributed as dist
from common import BATCH_SIZE, INPUTS, LABELS, STEPS, WORLD_SIZE, Network, check, make_optimizer


def train(stage: int, folder: str) -> None:
    config = {
        "train_micro_batch_size_per_gpu": BATCH_SIZE,
        # The default buckets take gigabytes, whatever the model.
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0,
    }
    model = Network()
    engine, *_ = deepspeed.initialize(model=model, optimizer=make_optimizer(model), config=config)
    share = slice(dist.get_rank(), None, WORLD_SIZE)
    for _ in range(STEPS):
        loss = engine(INPUTS[share].to(engine.device), LABELS[share].to(engine.device))["loss"]
        engine.backward(loss)
        engine.step()
    engine.save_checkpoint(f"{folder}/stage-{stage}")

    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        check(f"DeepSpeed {deepspeed.__version__}, ZeRO stage {stage}", model, engine.device)
    engine.destroy()


def main(folder: str) -> None:
    deepspeed.init_distributed("tierce")
    for stage in range(4):
        train(stage, folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
