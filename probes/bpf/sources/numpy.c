/* NumPy reports each array's data to tracemalloc, whether or not tracemalloc is on. */

#define NUMPY_TRACE_DOMAIN 389047 /* NPY_TRACE_DOMAIN */

/* PyTraceMalloc_Track(domain, address, size) and _Untrack(domain, address). The hook is the event's kind. */
INLINE void handle_numpy(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    u64 domain = ARGUMENT_1(ctx), address = ARGUMENT_2(ctx), size = ARGUMENT_3(ctx);
    struct process *process = processes.lookup(&hit.process);
    if (!process)
        return;
    struct event event = {.process = hit.process, .time = time_if_metered(process), .kind = hit.hook};
    if (!charge_hit(process, hit.process, event.time) || (u32)domain != NUMPY_TRACE_DOMAIN || !address)
        return;
    event.block_address = address;
    event.block_size = hit.hook == EVENT_BLOCK_FREE ? size_from_header(process, address) : size;
    event.block_pool = DOMAIN_NUMPY << POOL_BITS;
    send_block(ctx, process, &event);
}

int on_numpy(struct pt_regs *ctx)
{
    handle_numpy(ctx);
    return 0;
}
