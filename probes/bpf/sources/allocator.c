/* Allocations, frees and failures, on every device. */

/* The totals that a caching allocator last reported, by process and device. */
struct device_total {
    u64 allocated, reserved;
};
BPF_HASH(device_totals, u64, struct device_total, 4096);
/* Under a budget, the lowest `allocated` since the collector last took the entry. */
BPF_HASH(device_floors, u64, u64, 4096);

INLINE void lower_floor(u64 key, u64 allocated)
{
    u64 *floor = device_floors.lookup(&key);
    if (!floor)
        device_floors.insert(&key, &allocated);
    else if (allocated < *floor)
        *floor = allocated;
}

/* Fills in a refusal, and wakes the collector so that it can ask the driver who else uses the GPU before the exit. */
INLINE void describe_refusal(struct event *event, u64 size, s64 allocated, s64 reserved, u16 device)
{
    struct thread *thread = current_thread(event->process);
    event->kind = EVENT_REFUSAL_ON_DEVICE;
    event->refusal_size = size;
    event->refusal_allocated = allocated;
    event->refusal_reserved = reserved;
    event->refusal_device = device;
    if (thread) {
        event->refusal_free_kib = thread->device_free >> 10;
        event->refusal_knows_free = thread->device_free & 1;
        thread->device_free = 0;
    }
    struct lifecycle_record record = {.kind = DETAIL_REFUSAL};
    details.ringbuf_output(&record, sizeof(record), BPF_RB_FORCE_WAKEUP);
}

/* glibc keeps a chunk's size in the word before it. Other allocators do not, so the first blocks are checked. */
#define HEADERS_CHECKED 16
#define HEADER_FLAGS 7
#define HEADER_IS_MAPPED 2
#define HEADER_BYTES 16
#define SMALLEST_PAGE 4096
#define LARGEST_PAGE 65536

INLINE void check_header(struct process *process, u64 address, u64 size)
{
    if ((u64)process->glibc_headers >= HEADERS_CHECKED)
        return;
    u64 header = user_word(address - 8), spare = (header & ~HEADER_FLAGS) - size;
    bool fits = spare < (header & HEADER_IS_MAPPED ? 2 * LARGEST_PAGE : 8 * HEADER_BYTES);
    process->glibc_headers = fits ? process->glibc_headers + 1 : -HEADERS_CHECKED;
}

/* Gives the size of a block that is about to be freed, to within malloc's rounding, or 0. */
INLINE u64 size_from_header(struct process *process, u64 address)
{
    u64 header = process->glibc_headers > 0 ? user_word(address - 8) : 0;
    if (header < 2 * HEADER_BYTES || header >> 48)
        return 0;
    u64 size = (header & ~HEADER_FLAGS) - HEADER_BYTES;
    return header & HEADER_IS_MAPPED ? size & -SMALLEST_PAGE : size;
}

/* Applies --device. One probe site serves every GPU and the CPU's shared memory, so it cannot just be left out. */
INLINE bool is_recorded(struct process *process, u16 device)
{
    return !process->only_device || process->only_device == (u8)device + 1;
}

/* reportMemoryUsageToProfiler(address, signed size, allocated, reserved, device) */
INLINE bool decode_report(struct pt_regs *ctx, struct hit *hit, struct process *process, struct event *event)
{
    s64 change = ARGUMENT_2(ctx);
    event->kind = change < 0 ? EVENT_BLOCK_FREE : EVENT_BLOCK_ALLOCATE;
    event->block_address = ARGUMENT_1(ctx);
    event->block_size = change < 0 ? -change : change;
    event->block_device = one_name(ARGUMENT_5(ctx));
    if (!is_recorded(process, event->block_device))
        return false;
    if ((u8)event->block_device != DEVICE_CPU) {
        u64 key = hit->process | (u64)event->block_device << 32;
        struct device_total now = {ARGUMENT_3(ctx), ARGUMENT_4(ctx)}, *known = device_totals.lookup(&key);
        if (known)
            *known = now;
        else
            device_totals.insert(&key, &now);
        if (process->metered && change < 0)
            lower_floor(key, now.allocated);
        return change != 0;
    }
    /* While the target runs its own profiler, the CPU allocator in libc10 reports its blocks here too. */
    u64 caller = RETURN_ADDRESS(ctx, hit->entry_sp);
    event->block_pool = PROVIDER_SHARED;
    return change != 0 && (caller < process->c10_start || caller >= process->c10_end);
}

INLINE bool decode_event(struct pt_regs *ctx, struct hit *hit, struct process *process, struct event *event)
{
    /* Read before the branches: the verifier refuses a context pointer that the compiler has offset. */
    u64 first = ARGUMENT_1(ctx), second = ARGUMENT_2(ctx), third = ARGUMENT_3(ctx), fourth = ARGUMENT_4(ctx);
    OPAQUE(first);
    OPAQUE(second);
    OPAQUE(third);
    OPAQUE(fourth);
    switch (hit->hook) {
    case HOOK_CPU_ALLOCATE:
        event->kind = EVENT_BLOCK_ALLOCATE;
        event->block_address = second;
        event->block_size = third;
        if (third)
            check_header(process, second, third);
        return third != 0;
    case HOOK_CPU_FREE:
        event->kind = EVENT_BLOCK_FREE;
        event->block_address = second;
        event->block_size = second ? size_from_header(process, second) : 0;
        return second != 0;
    case HOOK_CPU_OUT_OF_MEMORY:
        event->kind = EVENT_BLOCK_OUT_OF_MEMORY;
        event->block_size = second;
        return second != 0;
    case HOOK_DEVICE_OUT_OF_MEMORY:
        if ((u8)fourth == DEVICE_CPU || !is_recorded(process, one_name(fourth)))
            return false;
        describe_refusal(event, first, second, third, one_name(fourth));
        return true;
    case HOOK_DEVICE_REPORT:
        return decode_report(ctx, hit, process, event);
    default:
        return decode_wrapping(ctx, hit, event);
    }
}

INLINE void handle_allocator(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct event event = {.process = hit.process};
    struct process *process = processes.lookup(&hit.process);
    if (!process)
        return;
    /* Until the event is sent, `time` is that of the hit, from which finish_event works out what to charge. */
    event.time = time_if_metered(process);
    /* A failure is recorded even while a budget's window is closed. */
    bool is_failure = hit.hook == HOOK_CPU_OUT_OF_MEMORY || hit.hook == HOOK_DEVICE_OUT_OF_MEMORY;
    if (!(charge_hit(process, hit.process, event.time) || is_failure) || !decode_event(ctx, &hit, process, &event))
        return;
    send_block(ctx, process, &event);
}

int on_allocator(struct pt_regs *ctx)
{
    handle_allocator(ctx);
    return 0;
}
