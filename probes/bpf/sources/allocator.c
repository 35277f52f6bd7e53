/* Allocations, frees and failures, on every device. */

/* What a caching allocator last said that it has, by process and device. */
struct device_total {
    u64 allocated, reserved;
};
BPF_HASH(device_totals, u64, struct device_total, 4096);

/* reportMemoryUsageToProfiler(address, signed size, allocated, reserved, device) */
INLINE bool decode_report(struct pt_regs *ctx, struct hit *hit, struct process *process, struct event *event)
{
    s64 change = ARGUMENT_2(ctx);
    event->kind = change < 0 ? EVENT_BLOCK_FREE : EVENT_BLOCK_ALLOCATE;
    event->block_address = ARGUMENT_1(ctx);
    event->block_size = change < 0 ? -change : change;
    event->block_device = ARGUMENT_5(ctx);
    if ((u8)event->block_device != DEVICE_CPU) {
        u64 key = hit->process | (u64)event->block_device << 32;
        struct device_total now = {ARGUMENT_3(ctx), ARGUMENT_4(ctx)}, *known = device_totals.lookup(&key);
        if (known)
            *known = now;
        else
            device_totals.insert(&key, &now);
        return change != 0;
    }
    /* While the target runs its own profiler, the CPU allocator in libc10 reports its blocks here too. */
    u64 caller = RETURN_ADDRESS(ctx, hit->entry_sp);
    event->block_device = DEVICE_CPU;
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
        return third != 0;
    case HOOK_CPU_FREE:
        event->kind = EVENT_BLOCK_FREE;
        event->block_address = second;
        return second != 0;
    case HOOK_CPU_OUT_OF_MEMORY:
        event->kind = EVENT_BLOCK_OUT_OF_MEMORY;
        event->block_size = second;
        return second != 0;
    case HOOK_DEVICE_OUT_OF_MEMORY:
        event->kind = EVENT_BLOCK_OUT_OF_MEMORY;
        event->block_size = first;
        event->block_device = fourth;
        return (u8)fourth != DEVICE_CPU;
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
    /* While an event has no time of its own yet, that field has the time of the hit. */
    event.time = time_if_metered(process);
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
