/* The driver hands out address ranges that the host cannot read, and keeps the account of each GPU. */

#include "ledger.h"

#include <pthread.h>

#define GRANULE (2 * MIB)
#define CONTEXT_BYTES (16 * MIB)

struct handle {
    size_t bytes;
    int gpu;
};

static struct ledger *ledger;
static struct account *own;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
__thread int standin_device;

/* Returns the GPU behind a process's number for it, or -1. */
int standin_gpu(int device)
{
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible)
        return device < GPUS ? device : -1;
    return 2 * device < strlen(visible) ? visible[2 * device] - '0' : -1;
}

static int charge(int gpu, long bytes)
{
    pthread_mutex_lock(&lock);
    if (!own) {
        ledger = open_ledger();
        own = &ledger->account[__sync_fetch_and_add(&ledger->accounts, 1) % ACCOUNTS];
        own->pid = getpid();
    }
    int result = 0;
    /* A forked child has its parent's pointers, and none of the memory. */
    if (own->pid == getpid()) {
        own->used[gpu] = own->used[gpu] ?: CONTEXT_BYTES;
        result = bytes > 0 && used_on(ledger, gpu) + bytes > capacity() ? OUT_OF_MEMORY : 0;
        own->used[gpu] += result ? 0 : bytes;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

static char *reserve(size_t bytes)
{
    char *range = mmap(0, bytes + 2 * GRANULE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char *start = (char *)(((uintptr_t)range + 2 * GRANULE) & -GRANULE);
    munmap(range, start - getpagesize() - range);
    munmap(start + bytes, range + 2 * GRANULE - start);
    /* The page before a range holds what is needed to free it. */
    mprotect(start - getpagesize(), getpagesize(), PROT_READ | PROT_WRITE);
    return start;
}

static size_t whole_pages(size_t bytes)
{
    return (bytes + getpagesize() - 1) & -(size_t)getpagesize();
}

int standin_allocate(char **address, size_t bytes)
{
    struct handle handle = {bytes, standin_gpu(standin_device)};
    if (charge(handle.gpu, bytes))
        return OUT_OF_MEMORY;
    *address = reserve(whole_pages(bytes));
    ((struct handle *)*address)[-1] = handle;
    return 0;
}

/* Returns the size that was freed. */
size_t standin_free(char *address)
{
    struct handle handle = ((struct handle *)address)[-1];
    munmap(address - getpagesize(), getpagesize() + whole_pages(handle.bytes));
    charge(handle.gpu, -handle.bytes);
    return handle.bytes;
}

int cuMemAlloc_v2(char **address, size_t bytes) { return !bytes ? 1 : standin_allocate(address, bytes) ? OUT_OF_MEMORY : 0; }
int cuMemFree_v2(char *address) { return !standin_free(address); }
int cuMemAddressReserve(char **address, size_t bytes) { return !(*address = reserve(bytes)); }
int cuMemAddressFree(char *address, size_t bytes) { return !!munmap(address - getpagesize(), getpagesize() + bytes); }

int cuMemCreate(struct handle **handle, size_t bytes, const int *properties)
{
    enum { LOCATION_ID = 3 };
    int gpu = standin_gpu(properties[LOCATION_ID]);
    if (charge(gpu, bytes))
        return OUT_OF_MEMORY;
    *handle = malloc(sizeof(**handle));
    **handle = (struct handle){bytes, gpu};
    return 0;
}

int cuMemRelease(struct handle *handle)
{
    charge(handle->gpu, -handle->bytes);
    free(handle);
    return 0;
}

int cuMemMap(char *address, size_t bytes) { return mprotect(address, bytes, PROT_NONE) ? 1 : 0; }
int cuMemUnmap(char *address, size_t bytes) { return madvise(address, bytes, MADV_DONTNEED) ? 1 : 0; }

int cuMemGetInfo_v2(size_t *left, size_t *total)
{
    charge(standin_gpu(standin_device), 0);
    *left = (*total = capacity()) - used_on(ledger, standin_gpu(standin_device));
    return 0;
}

int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = GRANULE, 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }
int cuCtxGetCurrent(uintptr_t *context) { return *context = 1, 0; }
int cuDeviceGet(int *device, int number) { return *device = number, 0; }
int cuDeviceGetAttribute(int *value) { return *value = 0; }
