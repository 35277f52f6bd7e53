"""A device is stored as c10::Device is passed: the type in the low byte and the index in the high one."""

CPU = 0
_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 9: "xla", 12: "xpu", 13: "mps", 14: "meta", 15: "hpu", 19: "mtia"}
TYPE_NAMES = (*_TYPES.values(), "privateuseone")


def device_name(device: int) -> str:
    kind, index = device & 0xFF, device >> 8
    name = "privateuseone" if kind == 20 else _TYPES.get(kind, f"device{kind}")
    return name if kind == CPU or index >= 0x80 else f"{name}:{index}"
