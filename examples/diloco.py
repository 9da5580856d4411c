"""Trains a small language model on several sites, whose machines may come and go.

The method is DiLoCo (Douillard and others, 2023). In each round, every site takes some steps by
itself. The sites then average how far they have moved, in `int8`, and an outer optimizer takes that
mean for its gradient. So the slow link carries a byte for each parameter once a round.

    TIERCE_SITE=east tierce run --elastic -n 2 -- python examples/diloco.py
    TIERCE_SITE=west tierce run --join HOST -n 2 -- python examples/diloco.py

The first command prints the token and the HOST for the second.
"""

import argparse
import copy
from pathlib import Path
from pydoc_data.topics import topics

import tierce
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

CONTEXT = 32
WIDTH = 64
BATCH = 16


class LanguageModel(nn.Module):
    """A transformer that predicts the next byte."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, lines: Tensor) -> Tensor:
        """Returns the loss on lines of `CONTEXT + 1` bytes."""
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, lines.device)
        hidden = self.layers(self.bytes(lines[:, :-1]) + self.positions.weight, mask)
        return nn.functional.cross_entropy(self.head(hidden).mT, lines[:, 1:])


class Site:
    """This site's copy of the model. Its groups last only until the job's members change."""

    def __init__(self, model: nn.Module) -> None:
        self.model = copy.deepcopy(model)
        self.ddp = nn.parallel.DistributedDataParallel(
            self.model, process_group=tierce.site_group(), init_sync=False
        )
        # It is no part of the job's state, so it starts afresh on newcomers and members alike.
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3)
        self.everyone = tierce.new_group(wire="int8")

    def train(self, model: nn.Module, batches: Tensor) -> Tensor:
        """Takes a step for each batch, from the weights of `model`. Returns the last loss."""
        self.model.load_state_dict(model.state_dict())
        for lines in batches:
            self.optimizer.zero_grad()
            loss: Tensor = self.ddp(lines)
            loss.backward()
            self.optimizer.step()
        return loss.detach()

    @torch.no_grad()
    def exchange(self, model: nn.Module) -> None:
        """Gives `model`, as its gradient, the mean of the ways back from where the sites have got to."""
        parameters = list(model.parameters())
        way_back = parameters_to_vector(parameters) - parameters_to_vector(self.model.parameters())
        dist.all_reduce(way_back, dist.ReduceOp.AVG, self.everyone)
        parts = way_back.split([parameter.numel() for parameter in parameters])
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)


def draw_batches(text: Tensor, count: int, seed: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - CONTEXT, (count, BATCH, 1), generator=generator)
    return text[starts + torch.arange(CONTEXT + 1)].long()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small language model with DiLoCo.")
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's own help)")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--local-steps", type=int, default=20, help="steps in each round")
    parser.add_argument("--min-ranks", type=int, default=1, help="with fewer, the job waits")
    options = parser.parse_args()
    raw = options.text.read_bytes() if options.text else "".join(topics.values()).encode()
    if len(raw) <= CONTEXT or options.local_steps < 1:
        parser.error(f"it needs a text of more than {CONTEXT} bytes, and at least one local step")
    text = torch.frombuffer(bytearray(raw), dtype=torch.uint8)

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", dist.get_node_local_rank(0) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    model = LanguageModel().to(device)
    outer = torch.optim.SGD(model.parameters(), lr=0.7, momentum=0.5, nesterov=True)
    job = tierce.Elastic({"model": model, "outer": outer}, min_ranks=options.min_ranks)

    generation = None
    while job.step < options.rounds:
        # One attempt is one round. If a rank is lost, the others take the round again.
        with job.attempt() as attempt:
            if generation != job.generation:
                site = Site(model)
                generation = job.generation
            batches = draw_batches(text, options.local_steps, seed=job.step * job.size + job.rank)
            loss = site.train(model, batches.to(device))
            site.exchange(model)
            dist.all_reduce(loss, dist.ReduceOp.AVG)
            members = f"ranks: {job.size}, sites: {len(set(tierce.sites()))}"
            if attempt.commit():
                outer.step()
                if job.rank == 0:
                    print(f"round {job.step}: loss {loss.item():.3f}, {members}")


if __name__ == "__main__":
    main()
