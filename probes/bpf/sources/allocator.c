/* Allocations, frees and failures, on every device. */

/* What a caching allocator last said that it has, by process and device. */
struct device_total {
    u64 allocated, reserved;
};
BPF_HASH(device_totals, u64, struct device_total, 4096);

/* Frees that found the ring full. The collector ends those blocks, so that none looks like a leak. */
BPF_F_TABLE("hash", struct block, struct lost_free, lost_frees, 262144, BPF_F_NO_PREALLOC);

INLINE void remember_lost_free(struct event *event)
{
    struct block block = {event->address, event->process, event->device, event->source};
    struct lost_free *earlier = lost_frees.lookup(&block);
    struct lost_free times = {.first = earlier ? earlier->first : event->time, .last = event->time};
    if (lost_frees.update(&block, &times))
        count(COUNT_UNPLACED_FREES);
    count(COUNT_FREES);
}

/* reportMemoryUsageToProfiler(address, signed size, allocated, reserved, device) */
INLINE bool decode_report(struct pt_regs *ctx, struct hit *hit, struct process *process, struct event *event)
{
    s64 change = ARGUMENT_2(ctx);
    event->kind = change < 0 ? EVENT_FREE : EVENT_ALLOCATE;
    event->address = ARGUMENT_1(ctx);
    event->size = change < 0 ? -change : change;
    event->device = ARGUMENT_5(ctx);
    if ((u8)event->device != DEVICE_CPU) {
        u64 key = hit->process | (u64)event->device << 32;
        struct device_total now = {ARGUMENT_3(ctx), ARGUMENT_4(ctx)}, *known = device_totals.lookup(&key);
        if (known)
            *known = now;
        else
            device_totals.insert(&key, &now);
        return change != 0;
    }
    /* While the target runs its own profiler, the CPU allocator in libc10 reports its blocks here too. */
    u64 caller = RETURN_ADDRESS(ctx, hit->entry_sp);
    event->device = DEVICE_CPU;
    event->source = SOURCE_SHARED;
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
    switch (hit->site) {
    case SITE_CPU_ALLOCATE:
        event->kind = EVENT_ALLOCATE;
        event->address = second;
        event->size = third;
        return third != 0;
    case SITE_CPU_FREE:
        event->kind = EVENT_FREE;
        event->address = second;
        return second != 0;
    case SITE_CPU_OUT_OF_MEMORY:
        event->kind = EVENT_OUT_OF_MEMORY;
        event->size = second;
        return second != 0;
    case SITE_DEVICE_OUT_OF_MEMORY:
        event->kind = EVENT_OUT_OF_MEMORY;
        event->size = first;
        event->device = fourth;
        return (u8)fourth != DEVICE_CPU;
    case SITE_DEVICE_REPORT:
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
    bool is_failure = hit.site == SITE_CPU_OUT_OF_MEMORY || hit.site == SITE_DEVICE_OUT_OF_MEMORY;
    if (!(charge_hit(process, hit.process, event.time) || is_failure) || !decode_event(ctx, &hit, process, &event))
        return;
    struct thread *thread = current_thread(hit.process);
    count_block(process, &event);
    if (!passes_sampling(process, thread, &event))
        return;
    event.tid = thread ? thread->tid : visible_id(bpf_get_current_task());
    if (thread && process->sizes_word) {
        event.share = current_scope(thread);
        event.extra = outermost_signature(thread);
    }
    if (REREAD(event.kind) != EVENT_FREE) {
        if (REREAD(event.source) == SOURCE_SHARED)
            event.share = shared_file_at(event.address);
        if (thread) {
            thread->event = event;
            return capture_stack(ctx, process, thread, ctx, false);
        }
        count(COUNT_STACKS);
    }
    event.time = bpf_ktime_get_ns();
    if (send_event(&event))
        return;
    if (REREAD(event.kind) == EVENT_FREE)
        remember_lost_free(&event);
    else
        count(COUNT_ALLOCATIONS);
}

int on_allocator(struct pt_regs *ctx)
{
    handle_allocator(ctx);
    return 0;
}
