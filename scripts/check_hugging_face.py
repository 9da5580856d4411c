"""Splits a public model with `tierce reshard`, joins it, and checks each step with PyTorch.

Usage: check_hugging_face.py TIERCE NEW_FOLDER
"""

import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer  # type: ignore[import-not-found]

MODEL = "distilbert/distilgpt2"
SPLITS = {"*.wte.weight": 0, "*.mlp.c_fc.*": -1, "*.mlp.c_proj.weight": 0}
MAX_MEMORY_KIB = 16 * 1024


def reshard(tierce: str, source: Path, target: Path, ranks: int, *flags: str) -> Path:
    """Runs the command, checks its peak memory, and returns the target."""
    # A child of this process would count the memory that it had before its `exec`.
    report = target.with_suffix(".kib")
    command = [tierce, "reshard", str(source), str(target), "--ranks", str(ranks), *flags]
    subprocess.run(["time", "--format=%M", f"--output={report}", *command], check=True)
    peak = int(report.read_text())
    print(f"peak memory: {peak / 1024:.1f} MiB", flush=True)
    assert peak < MAX_MEMORY_KIB
    return target


def tensors_of(folder: Path) -> dict[str, torch.Tensor]:
    files = map(load_file, folder.glob("model*.safetensors"))
    return {name: tensor for file in files for name, tensor in file.items()}


def check_shards(folder: Path, ranks: int, whole: dict[str, torch.Tensor]) -> None:
    """Checks that each rank has its `torch.chunk` of the split tensors, and all of the others."""
    for rank in range(ranks):
        expected = dict(whole)
        for pattern, axis in SPLITS.items():
            for name in whole:
                if fnmatchcase(name, pattern):
                    expected[name] = whole[name].chunk(ranks, axis)[rank]
        shard = load_file(folder / f"rank-{rank:05}.safetensors")
        torch.testing.assert_close(shard, expected, rtol=0, atol=0)


def logits(folder: Path) -> torch.Tensor:
    model, loading = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"], loading
    tokens = AutoTokenizer.from_pretrained(folder)("The ranks agree on", return_tensors="pt")
    with torch.no_grad():
        result: torch.Tensor = model(**tokens).logits
    return result


def check_round_trip(tierce: str, source: Path, work: Path) -> None:
    whole = tensors_of(source)
    expected = logits(source)
    flags = [f"--split={pattern}={axis}" for pattern, axis in SPLITS.items()]
    work.mkdir(parents=True)
    four = reshard(tierce, source, work / "four", 4, *flags)
    check_shards(four, 4, whole)
    three = reshard(tierce, four, work / "three", 3)
    check_shards(three, 3, whole)
    joined = reshard(tierce, three, work / "joined", 1)
    in_parts = reshard(tierce, three, work / "in-parts", 1, "--max-file-size=50M")
    assert len(list(in_parts.glob("*.safetensors"))) > 1
    for folder in joined, in_parts:
        torch.testing.assert_close(tensors_of(folder), whole, rtol=0, atol=0)
        assert torch.equal(logits(folder), expected)
    shutil.rmtree(work)


def main() -> None:
    tierce = sys.argv[1]
    work = Path(sys.argv[2])
    cached = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    check_round_trip(tierce, cached, work / "from-one-file")

    indexed = work / "indexed"
    model = AutoModelForCausalLM.from_pretrained(cached).to(torch.bfloat16)
    model.save_pretrained(indexed, max_shard_size="40MB")
    AutoTokenizer.from_pretrained(cached).save_pretrained(indexed)
    assert (indexed / "model.safetensors.index.json").exists()
    check_round_trip(tierce, indexed, work / "from-an-index")
    print("the joined models have the same tensors and logits")


if __name__ == "__main__":
    main()
