/* A stand-in for NVIDIA's library: one GPU, on which the process named by GPU_PID has 5 GiB. */
#include <stdlib.h>

struct process {
    unsigned pid;
    unsigned long long used;
    unsigned instance, compute_instance;
};

int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetUUID(void *handle, char *text) { return *text = 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = 1, 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **handle) { return *handle = handle, 0; }

int nvmlDeviceGetComputeRunningProcesses_v3(void *handle, unsigned *count, struct process *processes)
{
    enum { INSUFFICIENT_SIZE = 7 };
    *count = 1;
    if (!processes)
        return INSUFFICIENT_SIZE;
    *processes = (struct process){atoi(getenv("GPU_PID")), 5ULL << 30};
    return 0;
}
