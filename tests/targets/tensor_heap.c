/* Gives tensors a heap of their own beside glibc's, as PyTorch's mimalloc does on arm64. It keeps all that is freed. */

#include <stddef.h>
#include <sys/mman.h>

#define HEAP_BYTES (1ul << 33)

void __libc_free(void *address);
static char *heap;
static size_t used;

int posix_memalign(void **address, size_t alignment, size_t size)
{
    heap = heap ?: mmap(0, HEAP_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    *address = heap + 4096 + __sync_fetch_and_add(&used, (size + 4095) & -4096);
    return 0;
}

void free(void *address)
{
    if (!heap || (size_t)((char *)address - heap) >= HEAP_BYTES)
        __libc_free(address);
}
