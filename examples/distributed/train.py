"""Fits a small network of which each node holds a shard. Usage: train.py OUTPUT_FOLDER STEPS SAVE_EVERY"""

import os
import shutil
import sys
from pathlib import Path

import torch
from torch import distributed, nn
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

output, steps, save_every = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
distributed.init_process_group("gloo")
rank, nodes = distributed.get_rank(), distributed.get_world_size()
torch.set_num_threads(1)
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(2, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 2))
fully_shard(model, mesh=distributed.init_device_mesh("cpu", (nodes,)))
optimizer = torch.optim.Adam(model.parameters(), lr=0.003)


def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


# Rank 0 writes .metadata once every rank has written its shard.
done = max((int(file.parent.name.removeprefix("step-")) for file in output.glob("step-*/.metadata")), default=0)
if done:
    checkpoint.load(saved := state(), checkpoint_id=output / f"step-{done}")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
print(f"resuming from step-{done}" if done else "starting from the beginning")

for step in range(done + 1, steps + 1):
    inputs = torch.randn(64, 2, generator=torch.Generator().manual_seed(step * nodes + rank))
    loss = nn.functional.mse_loss(model(inputs), inputs.cumprod(dim=1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % save_every == 0:
        checkpoint.save(state(), checkpoint_id=output / f"step-{step}")
        shutil.rmtree(output / f"step-{step - 2 * save_every}", ignore_errors=True)
        print(f"step {step} saved, loss {loss.item():.4f}")

weights = {name: shard.full_tensor() for name, shard in model.state_dict().items()}
if rank == 0:
    torch.save(weights, output / "weights.pt")
distributed.destroy_process_group()
# Gloo's threads can abort the process while Python shuts down (pytorch/pytorch#190489), so leave before that.
sys.stdout.flush()
os._exit(0)
