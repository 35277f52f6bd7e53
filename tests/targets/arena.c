/* A library with memory and waits of its own, for tests/example_source. It reports each to a function that can be probed. */

#include <stdlib.h>
#include <unistd.h>

#define REPORTER __attribute__((noipa))

REPORTER void arena_took(void *block, size_t size) { getpid(); }
REPORTER void arena_gave(void *block) { getppid(); }
REPORTER void arena_sleeps(void) { getuid(); }
REPORTER void arena_woke(void) { getgid(); }

void *arena_take(size_t size)
{
    void *block = malloc(size);
    arena_took(block, size);
    return block;
}

void arena_give(void *block)
{
    arena_gave(block);
    free(block);
}

void arena_wait(unsigned microseconds)
{
    arena_sleeps();
    usleep(microseconds);
    arena_woke();
}
