/* Each handle takes memory from the driver, behind PyTorch's back, as the real library's does. */

#include <stddef.h>

int cuMemAlloc_v2(void **address, size_t bytes);

int cublasCreate_v2(void **handle)
{
    enum { ALLOC_FAILED = 3 };
    return cuMemAlloc_v2(handle, 8 << 20) ? ALLOC_FAILED : 0;
}
