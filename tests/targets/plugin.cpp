// A library with the frames that are hard to unwind or to name. NAME sets the name of its inner function.
#include <alloca.h>
#include <time.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <string>
#include <vector>

#ifndef NAME
#define NAME inner
#endif

using Allocate = void *(*)(size_t);
static volatile size_t sink;

thread_local char scratch[3000];
thread_local long counter = 7;

namespace plugin {

template <typename T> struct Box {
    __attribute__((always_inline)) T *fill(Allocate allocate, size_t bytes)
    {
        T *block = static_cast<T *>(allocate(bytes)); // INLINED
        sink = sink + 1;
        return block;
    }
};

__attribute__((noinline)) void NAME(Allocate allocate, size_t bytes)
{
    Box<float>().fill(allocate, bytes); // INLINING
    sink = sink + counter++ + scratch[bytes % 3000]++;
}

// Over-aligned locals, alloca and arguments on the stack make GCC keep the frame address in memory.
__attribute__((noinline, noipa)) long wide(char *a, char *b, long c, long d, long e, long f, long g, long h)
{
    return *a + *b + c + d + e + f + g + h;
}

__attribute__((noinline)) void realigned(Allocate allocate, size_t bytes)
{
    alignas(64) char aligned[64] = {};
    char *dynamic = static_cast<char *>(alloca(bytes % 100 + 1));
    *dynamic = 1;
    NAME(allocate, bytes);
    sink = wide(aligned, dynamic, 1, 2, 3, 4, 5, 6);
}

__attribute__((noinline)) static void untouched_pages(Allocate allocate, size_t bytes)
{
    volatile char large[20000];
    large[0] = 1;
    realigned(allocate, bytes);
    sink = large[0];
}

} // namespace plugin

extern "C" {

void work(Allocate allocate, size_t bytes)
{
    plugin::untouched_pages(allocate, bytes);
    sink = sink + 1;
}

void call_back(void (*callback)())
{
    callback();
    sink = sink + 1;
}

void read_clock(long milliseconds)
{
    timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    do
        clock_gettime(CLOCK_MONOTONIC, &now);
    while ((now.tv_sec - start.tv_sec) * 1000 + (now.tv_nsec - start.tv_nsec) / 1000000 < milliseconds);
}

size_t templates(int count)
{
    std::map<std::string, std::vector<int>> groups;
    for (int i = 0; i < count; i++)
        groups[std::to_string(i % 7)].push_back(i);
    for (auto &[_, values] : groups)
        std::sort(values.begin(), values.end(), [&](int a, int b) { return a % count > b % count; });
    return groups.size();
}
}
