// A libtorch program with no Python.
#include <ATen/ATen.h>
#include <unistd.h>

#include <cstdio>
#include <vector>

std::vector<at::Tensor> cache;

__attribute__((noinline)) void handle(const at::Tensor &weight)
{
    at::Tensor hidden = at::mm(weight, weight);
    cache.push_back(at::relu(hidden));  // KEPT
}

int main()
{
    at::Tensor weight = at::ones({256, 256});
    handle(weight);
    std::puts("READY");
    std::fflush(stdout);
    for (;;) {
        handle(weight);
        usleep(20000);
    }
}
