/* Byte-weighted sampling: a block is recorded if a point of a Poisson process over allocated bytes falls in it. */

#define FRACTION_BITS 16
#define LN_2 45426 /* ln 2, in fixed point with FRACTION_BITS. */

/* The blocks whose frees are wanted: those that were sampled, and those that the census found. */
BPF_F_TABLE("hash", struct block_key, u8, watched, 1048576, BPF_F_NO_PREALLOC);

/*
 * Returns -log2 of a uniform random fraction, in fixed point. The first loop counts leading zeros, and the second
 * gets one bit of the fraction from each squaring. Neither branches, as that would multiply the verifier's work.
 */
INLINE u64 random_logarithm(void)
{
    u64 value = bpf_get_prandom_u32() | 1, zeros = 0, fraction = 0;
#pragma unroll
    for (int bits = 16; bits; bits /= 2) {
        u64 is_small = (value >> (32 - bits)) - 1;
        OPAQUE(is_small);
        u64 shift = (is_small >> 63) * bits;
        value <<= shift;
        zeros += shift;
    }
#pragma unroll
    for (int i = 0; i < FRACTION_BITS; i++) {
        value = value * value >> 31;
        u64 bit = value >> 32;
        fraction = fraction << 1 | bit;
        value >>= bit;
    }
    return ((zeros + 1) << FRACTION_BITS) - fraction;
}

/* The gaps of a Poisson process are exponential: -ln(uniform) * mean. */
INLINE u64 bytes_to_next_sample(u64 mean)
{
    return ((random_logarithm() * LN_2 >> FRACTION_BITS) * mean >> FRACTION_BITS) + 1;
}

INLINE bool is_sampled(struct process *process, struct thread *thread, u64 size)
{
    if (!thread->bytes_to_sample)
        thread->bytes_to_sample = bytes_to_next_sample(process->sample_bytes);
    bool hit = thread->bytes_to_sample <= size;
    thread->bytes_to_sample = hit ? 0 : thread->bytes_to_sample - size;
    return hit;
}

/* The key leaves out a GPU's index: a process's GPUs share an address space, and some frees do not name their GPU. */
INLINE struct block_key key_of_block(struct event *event)
{
    u16 device = (u8)event->block_device == DEVICE_CUDA ? DEVICE_CUDA : event->block_device;
    struct block_key block = {event->block_address, event->process, device, event->block_pool};
    return block;
}

/* Shared and wrapped blocks are few, and all are recorded, so that each can be counted once. */
INLINE bool passes_sampling(struct process *process, struct thread *thread, struct event *event)
{
    if (!process->sample_bytes || event->block_pool % (1 << POOL_BITS) || event->kind >= EVENT_BLOCK_OUT_OF_MEMORY)
        return true;
    struct block_key block = key_of_block(event);
    if (event->kind == EVENT_BLOCK_FREE)
        return watched.lookup(&block) && watched.delete(&block) == 0;
    if (thread && !is_sampled(process, thread, event->block_size))
        return false;
    u8 yes = 1;
    if (thread && watched.update(&block, &yes) == 0)
        return true;
    count(COUNT_ALLOCATIONS);
    return false;
}
