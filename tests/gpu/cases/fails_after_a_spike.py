"""A brief spike is the peak. The job then leaks, and is refused at a lower level."""

import torch

UNIT = torch.cuda.mem_get_info()[0] // 1000 // 512 * 512
torch.empty(900 * UNIT, dtype=torch.uint8, device="cuda")  # SPIKE
torch.cuda.empty_cache()
outputs = []
for _ in range(50):
    outputs.append(torch.empty(10 * UNIT, dtype=torch.uint8, device="cuda"))  # CULPRIT
    torch.empty(UNIT, dtype=torch.uint8, device="cuda")
torch.empty(600 * UNIT, dtype=torch.uint8, device="cuda")  # REFUSED
