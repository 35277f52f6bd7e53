/* Samples glibc's malloc where it returns, in short windows, and reports when a sampled block is freed. */

/* The number of the window that is open in a process. Outside one, the probes only look for sampled blocks. */
BPF_HASH(malloc_windows, u32, u32, 4096);
BPF_F_TABLE("hash", struct block_key, u8, malloc_samples, 262144, BPF_F_NO_PREALLOC);

/* A block also ends when malloc hands out its address again, as its free may have fallen between the windows. */
INLINE void end_sample(struct block_key *block)
{
    if (malloc_samples.lookup(block) && malloc_samples.delete(block) == 0) {
        struct event event = {.kind = EVENT_HEAP_FREE, .process = block->process, .time = bpf_ktime_get_ns()};
        event.heap_address = block->address;
        if (!send_event(&event))
            count(COUNT_HEAP);
    }
}

INLINE void send_heap_event(void *ctx, struct event *event, u32 account, const int family)
{
    u32 number = event->process;
    struct process *process = processes.lookup(&number);
    if (!process)
        return;
    struct thread *thread = current_thread(number);
    if (!thread)
        return count(COUNT_HEAP);
    event->tid = thread->tid;
    event->time = bpf_ktime_get_ns();
    thread->event = *event;
    thread->account = account;
    capture_stack(ctx, process, thread, family == UPROBE ? ctx : user_registers(thread), COUNT_HEAP, true, family);
}

INLINE void handle_malloc(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    u64 argument = ARGUMENT_1(ctx), result = RESULT(ctx);
    OPAQUE(argument);
    OPAQUE(result);
    u32 number = hit.process, account = number | MALLOC_ACCOUNT;
    struct meter *meter = meters.lookup(&account);
    if (!meter)
        return;
    /* The site's argument tells how many traps a hit on it costs. */
    __sync_fetch_and_add(&meter->spent_ns, meter->trap_ns * hit.argument + UNTIMED_NS);
    bool is_free = hit.hook == HEAPEVENT_FREE;
    struct block_key block = {.address = is_free ? argument : result, .process = number};
    if (!block.address)
        return;
    __sync_fetch_and_add(is_free ? &meter->frees : &meter->allocations, 1);
    end_sample(&block);

    u32 *window = is_free ? NULL : malloc_windows.lookup(&number);
    if (!window)
        return;
    struct event event = {.kind = EVENT_HEAP_MALLOC, .process = number};
    u64 header = user_word(block.address - 8);
    event.heap_address = block.address;
    event.heap_size = header & ~HEADER_FLAGS;
    event.heap_window = *window;
    /* A block that has a mapping of its own is seen exactly, at the system call. */
    if (header & HEADER_IS_MAPPED || bpf_get_prandom_u32() % MALLOC_SAMPLE_BYTES >= (u64)event.heap_size)
        return;
    u8 yes = 1;
    if (malloc_samples.update(&block, &yes))
        return count(COUNT_HEAP);
    send_heap_event(ctx, &event, MALLOC_ACCOUNT, UPROBE);
}

int on_malloc(struct pt_regs *ctx)
{
    handle_malloc(ctx);
    return 0;
}
