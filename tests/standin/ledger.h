/* Who has how much of each GPU. Processes that name the same file in STANDIN_LEDGER share their GPUs. */

#define _GNU_SOURCE
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define GPUS 2
#define ACCOUNTS 256
#define MIB (1ul << 20)
#define OUT_OF_MEMORY 2

struct account {
    int pid;
    size_t used[GPUS];
};

struct ledger {
    int nvml_clients, nvml_starts, accounts;
    struct account account[ACCOUNTS];
};

static inline struct ledger *open_ledger(void)
{
    const char *path = getenv("STANDIN_LEDGER");
    int file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666) : memfd_create("ledger", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, sizeof(struct ledger)))
        abort();
    struct ledger *ledger = mmap(0, sizeof(struct ledger), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return ledger;
}

static inline size_t capacity(void)
{
    const char *mib = getenv("STANDIN_GPU_MIB");
    return (mib ? atol(mib) : 1024) * MIB;
}

/* As with the real driver, a process's memory is given back when it exits, before anyone waits for it. */
static inline int is_running(int pid)
{
    char path[32];
    snprintf(path, sizeof(path), "/proc/%d/exe", pid);
    return access(path, F_OK) == 0;
}

static inline size_t used_on(struct ledger *ledger, int gpu)
{
    size_t used = 0;
    for (struct account *each = ledger->account; each < ledger->account + ledger->accounts; each++)
        if (each->used[gpu] && (each->pid == getpid() || is_running(each->pid)))
            used += each->used[gpu];
    return used;
}

static inline void write_uuid(unsigned char *uuid, int gpu)
{
    for (int i = 0; i < 16; i++)
        uuid[i] = 0x5a + 37 * i + 101 * gpu;
}
