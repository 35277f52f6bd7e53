/* Sends the allocations and frees of any source, with sampling, stacks and the count of what is lost. */

/* Frees that found the ring full. The collector ends those blocks, so that none looks like a leak. */
BPF_F_TABLE("hash", struct block_key, struct lost_free, lost_frees, 262144, BPF_F_NO_PREALLOC);

INLINE void remember_lost_free(struct event *event)
{
    struct block_key block = key_of_block(event);
    struct lost_free *earlier = lost_frees.lookup(&block);
    struct lost_free times = {.first = earlier ? earlier->first : event->time, .last = event->time};
    if (lost_frees.update(&block, &times))
        count(COUNT_UNPLACED_FREES);
    count(COUNT_FREES);
}

/* Sends a block's event, or any other that needs a stack. A lost one counts as `loss`, unless it is a free. */
INLINE void send_block_or_other(struct pt_regs *ctx, struct process *process, struct event *event, int loss)
{
    struct thread *thread = current_thread(event->process);
    count_block(process, event);
    if (!passes_sampling(process, thread, event))
        return;
    event->tid = thread ? thread->tid : visible_id(bpf_get_current_task());
    bool is_block = REREAD(event->kind) <= EVENT_BLOCK_BORROW;
    if (thread && process->sizes_word && is_block) {
        event->block_scope = current_scope(thread);
        event->block_signature = outermost_signature(thread);
    }
    if (REREAD(event->kind) != EVENT_BLOCK_FREE) {
        if (REREAD(event->block_pool) == PROVIDER_SHARED && is_block)
            event->block_share = shared_file_at(event->block_address);
        if (thread) {
            thread->event = *event;
            /* Arrays are made from a great many places, and NumPy's own frames would tell nothing. */
            bool native = !is_block || event->block_pool != DOMAIN_NUMPY << POOL_BITS;
            return capture_stack(ctx, process, thread, ctx, loss, native, UPROBE);
        }
        count(COUNT_STACKS);
    } else {
        event->block_is_collected = process->gc_collecting && (u32)user_word(process->gc_collecting);
    }
    event->time = bpf_ktime_get_ns();
    if (send_event(event))
        return;
    if (REREAD(event->kind) == EVENT_BLOCK_FREE)
        remember_lost_free(event);
    else
        count(loss);
}

INLINE void send_block(struct pt_regs *ctx, struct process *process, struct event *event)
{
    send_block_or_other(ctx, process, event, COUNT_ALLOCATIONS);
}
