/* NVML tells what the ledger has, and counts its own clients there. */

#include "ledger.h"

enum { UNINITIALIZED = 1, INSUFFICIENT_SIZE = 7 };

struct process {
    unsigned pid;
    unsigned long long used;
    unsigned instance, compute_instance;
};

static struct ledger *ledger;
static int starts;

int nvmlInitWithFlags(unsigned flags)
{
    ledger = ledger ?: open_ledger();
    __sync_fetch_and_add(&ledger->nvml_clients, 1);
    __sync_fetch_and_add(&ledger->nvml_starts, 1);
    return starts++, 0;
}

int nvmlShutdown(void) { return __sync_fetch_and_sub(&ledger->nvml_clients, 1), starts--, 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = GPUS, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) { return *handle = index + 1, 0; }

int nvmlDeviceGetUUID(uintptr_t handle, char *text)
{
    unsigned char uuid[16];
    write_uuid(uuid, handle - 1);
    text += sprintf(text, "GPU");
    for (int i = 0; i < 16; i++)
        text += sprintf(text, i == 0 || i == 4 || i == 6 || i == 8 || i == 10 ? "-%02x" : "%02x", uuid[i]);
    return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(uintptr_t handle, unsigned *count, struct process *processes)
{
    if (!starts)
        return UNINITIALIZED;
    unsigned room = *count;
    *count = 0;
    for (struct account *each = ledger->account; each < ledger->account + ledger->accounts; each++)
        if (each->used[handle - 1] && is_running(each->pid) && (*count)++ < room)
            processes[*count - 1] = (struct process){each->pid, each->used[handle - 1]};
    return *count > room ? INSUFFICIENT_SIZE : 0;
}

/* PyTorch calls these for the text of its out-of-memory error. */
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count) { return *count = 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = 13000, 0; }
