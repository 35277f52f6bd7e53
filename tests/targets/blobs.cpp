#include <ATen/ops/from_blob.h>

#include <cstdlib>

static char borrowed[8002];
static at::Tensor kept;

extern "C" void wrap_blobs()
{
    kept = at::from_blob(calloc(8001, 1), {8001}, free, at::kByte);
    borrowed[0] = 1;
    for (int i = 0; i < 3; i++)
        at::from_blob(borrowed, {8002}, at::kByte);
}
