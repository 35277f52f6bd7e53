"""Out of memory with 6% of the GPU in tensors. Each marked block lands in a cached segment 15 times its size, and
keeps the allocator from giving it back. The answer is fragmentation, the marked line, and the bytes that it pins.
"""

import torch

MIB = 1 << 20
# This is 1 MiB on a GPU of 1 GiB.
UNIT = torch.cuda.mem_get_info()[0] // (1000 * MIB) * MIB
print("UNIT", UNIT, flush=True)

activations = [torch.empty(30 * UNIT, dtype=torch.uint8, device="cuda") for _ in range(30)]
results, rest = [], []
while activations:
    activations.pop()
    results.append(torch.empty(2 * UNIT, dtype=torch.uint8, device="cuda"))  # CULPRIT
    rest.append(torch.empty(28 * UNIT, dtype=torch.uint8, device="cuda"))
rest.clear()
torch.empty(200 * UNIT, dtype=torch.uint8, device="cuda")  # REFUSED
