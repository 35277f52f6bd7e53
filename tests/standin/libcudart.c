/* The runtime passes allocations on to the driver, as the real one does. Kernels compute nothing. */

#include "ledger.h"

#include <dlfcn.h>
#include <time.h>

#include "driver_types.h"

extern __thread int standin_device;
int standin_gpu(int device), standin_allocate(void **address, size_t bytes);
int cuMemAlloc_v2(void **address, size_t bytes), cuMemFree_v2(void *address), cuMemGetInfo_v2(size_t *, size_t *);
size_t standin_free(void *address);

static size_t pool_used[GPUS], pool_most[GPUS];

int cudaMalloc(void **address, size_t bytes) { return cuMemAlloc_v2(address, bytes) ? OUT_OF_MEMORY : 0; }
int cudaFree(void *address) { return address && cuMemFree_v2(address); }
int cudaMemGetInfo(size_t *left, size_t *total) { return cuMemGetInfo_v2(left, total); }

int cudaMallocAsync(void **address, size_t bytes)
{
    if (standin_allocate(address, bytes))
        return OUT_OF_MEMORY;
    if ((pool_used[standin_device] += bytes) > pool_most[standin_device])
        pool_most[standin_device] = pool_used[standin_device];
    return 0;
}

int cudaFreeAsync(void *address) { return pool_used[standin_device] -= standin_free(address), 0; }
int cudaDeviceGetDefaultMemPool(uintptr_t *pool, int device) { return *pool = device + 1, 0; }

int cudaMemPoolGetAttribute(uintptr_t pool, enum cudaMemPoolAttr attribute, uint64_t *value)
{
    int is_peak = attribute == cudaMemPoolAttrUsedMemHigh || attribute == cudaMemPoolAttrReservedMemHigh;
    return *value = (is_peak ? pool_most : pool_used)[pool - 1], 0;
}

int cudaMemPoolSetAttribute(uintptr_t pool, enum cudaMemPoolAttr attribute)
{
    if (attribute == cudaMemPoolAttrUsedMemHigh)
        pool_most[pool - 1] = pool_used[pool - 1];
    return 0;
}

/* As with the real driver, pinned memory counts as RssShmem. */
int cudaHostAlloc(char **address, size_t bytes)
{
    char *range = mmap(0, getpagesize() + bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
    *(size_t *)range = getpagesize() + bytes;
    return *address = range + getpagesize(), 0;
}

int cudaFreeHost(char *address)
{
    return address && munmap(address - getpagesize(), *(size_t *)(address - getpagesize()));
}

/* All that comes back from the device is zero. */
int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind)
{
    if (kind == cudaMemcpyDeviceToHost)
        memset(to, 0, bytes);
    return 0;
}

/* Each kernel takes STANDIN_KERNEL_US, and as with the real runtime a wait for them spins. */
static double busy_until;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec / 1e3;
}

int cudaLaunchKernel(void)
{
    const char *microseconds = getenv("STANDIN_KERNEL_US");
    if (microseconds)
        busy_until = (busy_until > now() ? busy_until : now()) + atof(microseconds);
    return 0;
}

int cudaStreamSynchronize(void)
{
    while (now() < busy_until)
        ;
    return 0;
}

int __cudaLaunchKernel(void) { return cudaLaunchKernel(); }
int cudaDeviceSynchronize(void) { return cudaStreamSynchronize(); }
int cudaEventSynchronize(void) { return cudaStreamSynchronize(); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
{
    *properties = (struct cudaDeviceProp){
        .name = "stand-in", .major = 9, .totalGlobalMem = capacity(), .multiProcessorCount = 8, .warpSize = 32,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 48 << 10,
        .maxGridSize = {65535, 65535, 65535}, .maxThreadsDim = {1024, 1024, 1024}, .pciBusID = standin_gpu(device)};
    write_uuid((unsigned char *)&properties->uuid, standin_gpu(device));
    return 0;
}

int cudaGetDriverEntryPoint(const char *name, void **function, uint64_t flags, int *missing)
{
    *function = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name);
    if (missing)
        *missing = !*function;
    return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, uint64_t flags, int *missing)
{
    return cudaGetDriverEntryPoint(name, function, flags, missing);
}

int cudaGetDeviceCount(int *count)
{
    for (*count = 0; standin_gpu(*count) >= 0; ++*count)
        ;
    return 0;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *out, int device) { return cudaGetDeviceProperties(out, device); }
int cudaGetDevice(int *device) { return *device = standin_device, 0; }
int cudaSetDevice(int device) { return standin_device = device, 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, 0; }
int cudaDeviceGetAttribute(int *value) { return *value = 0; }
int cudaDeviceCanAccessPeer(int *can) { return *can = 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return *status = 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *most = -5, *least = 0; }
int cudaStreamCreateWithPriority(uintptr_t *stream) { static uintptr_t last = 64; return *stream = last += 8, 0; }
int cudaEventCreateWithFlags(uintptr_t *event) { return *event = 8, 0; }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out) { return memset(out, 0, sizeof(*out)), 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 1, 0; }
const char *cudaGetErrorString(void) { return "stand-in"; }
const char *cudaGetErrorName(void) { return "stand-in"; }
void *__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
