/* Sends the blocks that libarena hands out, and the times for which it makes a thread wait. */

BPF_TABLE("lru_hash", u64, u64, wait_starts, 4096);

INLINE void send_wait(struct pt_regs *ctx, struct process *process, struct event *event)
{
    u64 id = bpf_get_current_pid_tgid(), *start = wait_starts.lookup(&id);
    struct thread *thread = current_thread(event->process);
    if (!start || !thread)
        return count(COUNT_WAITS);
    event->kind = EVENT_WAIT_ENDED;
    event->wait_start_ns = *start;
    event->tid = thread->tid;
    thread->event = *event;
    capture_stack(ctx, process, thread, ctx, COUNT_WAITS, true, UPROBE);
}

int on_arena(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct event event = {.process = hit.process};
    struct process *process = processes.lookup(&hit.process);
    if (!process)
        return 0;
    if (hit.hook == ARENAHOOK_SLEEPS) {
        u64 id = bpf_get_current_pid_tgid(), now = bpf_ktime_get_ns();
        wait_starts.update(&id, &now);
    } else if (hit.hook == ARENAHOOK_WOKE) {
        send_wait(ctx, process, &event);
    } else {
        event.kind = hit.hook == ARENAHOOK_TOOK ? EVENT_BLOCK_ALLOCATE : EVENT_BLOCK_FREE;
        event.block_address = ARGUMENT_1(ctx);
        event.block_size = ARGUMENT_2(ctx);
        event.block_pool = DOMAIN_MALLOC << POOL_BITS;
        send_block(ctx, process, &event);
    }
    return 0;
}
