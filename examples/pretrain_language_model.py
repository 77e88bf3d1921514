"""Pretrain a small language model on an annealed mixture. After a kill, run it again on any number of ranks.

python pretrain_language_model.py --prepare
torchrun --nproc-per-node=2 pretrain_language_model.py
python pretrain_language_model.py
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import mldpfs
from mldpfs.loaders.torch import StreamingDataLoader, StreamingDataset

TOKENIZER = "distilbert/distilgpt2"
GLOBAL_BATCH_SIZE = 8
ANNEALING_STEP = 6
CHECKPOINT_INTERVAL = 4


def prepare_data(tokenizer):
    """Publish two small corpora that come with Python, and their tokens."""
    corpora = {"prose": "\n\n".join(topics.values()), "code": Path(argparse.__file__).read_text(encoding="utf-8")}
    for name, text in corpora.items():
        paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()][:500]
        mldpfs.write({"id": range(len(paragraphs)), "text": paragraphs}, name, key="id")
        mldpfs.tokenize_column(name, f"{name}:tokens", tokenizer)
        mldpfs.package(f"{name}-tokens", name, f"{name}:tokens")


def train(tokenizer, step_count, checkpoint_path):
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)

    mixture = mldpfs.Mix(
        {"prose-tokens": 0.8, "code-tokens": 0.2},
        schedule={ANNEALING_STEP: {"prose-tokens": 0.2, "code-tokens": 0.8}},
        endless=True,
    )
    pack = mldpfs.Pack("input_ids", 32, eos=tokenizer.eos_token_id, layout="transformers")
    loader = StreamingDataLoader(StreamingDataset(mixture, GLOBAL_BATCH_SIZE // world_size, shuffle=True, pack=pack))

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path)
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        loader.load_state_dict(checkpoint["data"])
        step = checkpoint["step"]
    parallel_model = torch.nn.parallel.DistributedDataParallel(model) if world_size > 1 else model

    for step, batch in zip(range(step + 1, step_count + 1), loader):  # noqa: B020
        # A mean over the tokens of all ranks gives the same gradient on any number of them.
        token_count = batch["labels"].ne(-100).sum()
        if world_size > 1:
            dist.all_reduce(token_count)
        loss = parallel_model(**batch, num_items_in_batch=token_count).loss
        (loss * world_size).backward()
        optimizer.step()
        optimizer.zero_grad()
        loss = loss.detach()
        if world_size > 1:
            dist.all_reduce(loss)
        if rank == 0:
            print(f"step {step}: loss {loss:.4f}", flush=True)
        if rank == 0 and step % CHECKPOINT_INTERVAL == 0:
            states = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": loader.state_dict()}
            torch.save({**states, "step": step}, checkpoint_path.with_suffix(".partial"))
            checkpoint_path.with_suffix(".partial").replace(checkpoint_path)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prepare", action="store_true", help="publish and tokenize the data, and exit")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    options = parser.parse_args()
    if options.prepare:
        prepare_data(AutoTokenizer.from_pretrained(TOKENIZER))
    else:
        train(AutoTokenizer.from_pretrained(TOKENIZER), options.steps, options.checkpoint)
