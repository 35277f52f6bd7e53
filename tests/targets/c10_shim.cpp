#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>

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

// A tensor that only C++ holds. One on another device has an address that is never read.
void *make_tensor(size_t bytes, int type, int index)
{
    static char *unmapped = reinterpret_cast<char *>(0x100000000000);
    c10::DataPtr data = c10::GetDefaultCPUAllocator()->allocate(type ? 0 : bytes);
    if (type) {
        unmapped += 1 << 30;
        data = c10::DataPtr(unmapped, unmapped, [](void *) {}, c10::Device(c10::DeviceType(type), index));
    }
    c10::Storage storage({}, bytes, std::move(data));
    auto key = type ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    auto tensor = c10::make_intrusive<c10::TensorImpl>(std::move(storage), key, caffe2::TypeMeta::Make<uint8_t>());
    tensor->set_sizes_contiguous({int64_t(bytes)});
    return tensor.release();
}

// What the CUDA and XPU caching allocators call.
void report(void *block, int64_t change, int type, int index)
{
    static size_t allocated;
    allocated += change;
    c10::reportMemoryUsageToProfiler(block, change, allocated, 3 * allocated, c10::Device(c10::DeviceType(type), index));
}

void report_failure(int64_t bytes, int type, int index)
{
    c10::reportOutOfMemoryToProfiler(bytes, 0, 0, c10::Device(c10::DeviceType(type), index));
}
}
