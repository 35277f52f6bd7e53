#include <c10/core/CPUAllocator.h>

extern "C" {

void *allocate(size_t bytes)
{
    try {
        return c10::GetDefaultCPUAllocator()->raw_allocate(bytes);
    } catch (const c10::Error &) {
        return nullptr;
    }
}

void release(void *block) { c10::GetDefaultCPUAllocator()->raw_deallocate(block); }

void churn(size_t bytes, size_t times)
{
    while (times--)
        release(allocate(bytes));
}

// What the CUDA and XPU caching allocators call.
void report(void *block, int64_t change, int type, int index)
{
    c10::reportMemoryUsageToProfiler(block, change, 0, 0, c10::Device(c10::DeviceType(type), index));
}

void report_failure(int64_t bytes, int type, int index)
{
    c10::reportOutOfMemoryToProfiler(bytes, 0, 0, c10::Device(c10::DeviceType(type), index));
}
}
