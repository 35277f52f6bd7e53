/*
 * A GPU's segments, what libraries take from its driver, blocks from cudaMallocAsync, and pinned memory.
 * Each decode_ function fills in the event, and tells whether there is one to send.
 */

#define ANY_GPU 0xff01
#define DATA_POINTER_CONTEXT 16
/* In CUmemAllocationProp: a location, which is a type and then an index. */
#define PROPERTIES_LOCATION 8
#define LOCATION_DEVICE 1

INLINE u16 cuda_device(u64 index)
{
    return (u8)index << 8 | DEVICE_CUDA;
}

/* Saves a call's arguments for its return. It returns false, as there is no event to send yet. */
INLINE bool begin_call(struct pending_call *call, struct hit *hit, u64 result_address, u64 size, u64 device)
{
    call->sp = hit->entry_sp;
    call->result_address = result_address;
    call->size = size;
    call->device = device;
    return false;
}

/* Tells by the stack pointer whether a return belongs to the saved call, and not to one whose entry was missed. */
INLINE bool end_call(struct pending_call *call, struct hit *hit)
{
    if (call->sp != hit->entry_sp)
        return false;
    call->sp = 0;
    return true;
}

/* record_trace(this, action, address, size, stream, device, pool's ID), at the instruction that calls it. */
INLINE bool decode_trace_entry(struct pt_regs *regs, struct hit *hit, struct thread *thread, struct event *event)
{
    u32 action = ARGUMENT_2(regs);
    thread->is_growing_cache = 0;
    /* Keep the device's free bytes for describe_refusal, which runs next. The low bit marks them as known. */
    if (action == TRACEACTION_OOM)
        thread->device_free = ARGUMENT_3(regs) | 1;
    if (action < TRACEACTION_SEGMENT_ALLOC || action > TRACEACTION_SEGMENT_UNMAP)
        return false;
    event->kind = EVENT_CACHE_SEGMENT_ALLOC + action - TRACEACTION_SEGMENT_ALLOC;
    event->cache_address = ARGUMENT_3(regs);
    event->cache_size = ARGUMENT_4(regs);
    event->cache_stream = ARGUMENT_5(regs);
    event->cache_device = cuda_device(ARGUMENT_6(regs));
    event->cache_is_private = hit->argument && (ARGUMENT_7_OF_CALL(regs) | ARGUMENT_8_OF_CALL(regs));
    return event->cache_size != 0;
}

INLINE bool decode_driver(struct pt_regs *regs, struct hit *hit, struct thread *thread, struct event *event)
{
    /* What the caching allocator takes is reported as its segments. */
    if (thread->is_growing_cache)
        return false;
    event->cache_address = ARGUMENT_1(regs);
    event->cache_size = ARGUMENT_2(regs);
    event->kind = EVENT_CACHE_LIBRARY_TAKE;
    switch (hit->hook) {
    case CUDAHOOK_DRIVER_ALLOCATE:
        return begin_call(&thread->driver_call, hit, ARGUMENT_1(regs), ARGUMENT_2(regs), 0);
    case CUDAHOOK_DRIVER_ALLOCATED:
        event->cache_address = user_word(thread->driver_call.result_address);
        event->cache_size = thread->driver_call.size;
        event->cache_device = ANY_GPU;
        return end_call(&thread->driver_call, hit) && (u32)RESULT(regs) == 0;
    case CUDAHOOK_DRIVER_CREATE: {
        u64 location = user_word(ARGUMENT_3(regs) + PROPERTIES_LOCATION);
        thread->created_bytes += (u32)location == LOCATION_DEVICE ? ARGUMENT_2(regs) : 0;
        thread->created_device = cuda_device(location >> 32);
        return false;
    }
    case CUDAHOOK_DRIVER_MAP:
        /* Memory that is mapped and was not made here is a peer's, as in NCCL's rings. */
        if (thread->created_bytes < ARGUMENT_2(regs))
            return false;
        thread->created_bytes -= ARGUMENT_2(regs);
        event->cache_device = thread->created_device;
        return true;
    case CUDAHOOK_DRIVER_FREE:
        event->cache_size = 0;
        /* Falls through. */
    default:
        event->kind = EVENT_CACHE_LIBRARY_GIVE;
        return true;
    }
}

INLINE bool decode_cache(struct pt_regs *regs, struct hit *hit, struct thread *thread, struct event *event)
{
    switch (hit->hook) {
    case CUDAHOOK_TRACE_ENTRY:
        return decode_trace_entry(regs, hit, thread, event);
    case CUDAHOOK_ALLOC_BLOCK:
        /* alloc_block(this, parameters, is_retry), whose parameters begin with the device. */
        thread->is_growing_cache = 1;
        event->kind = EVENT_CACHE_RETRY;
        event->cache_device = cuda_device(user_word(ARGUMENT_2(regs)));
        return (u8)ARGUMENT_3(regs);
    case CUDAHOOK_EMPTY_CACHE:
        event->kind = EVENT_CACHE_EMPTY;
        event->cache_device = ANY_GPU;
        /* With a pool's ID, it is a MemPool that is being destroyed. */
        return !(hit->argument && (ARGUMENT_2(regs) | ARGUMENT_3(regs)));
    default:
        return decode_driver(regs, hit, thread, event);
    }
}

/* A HostBlock has its size, which is rounded up, and then its address. */
INLINE void describe_pinned(struct hit *hit, struct event *event, u64 context, u8 kind)
{
    event->kind = kind;
    event->block_pool = DOMAIN_PINNED << POOL_BITS;
    event->block_size = user_word(context + hit->argument);
    event->block_address = user_word(context + hit->argument + 8);
}

INLINE bool decode_cuda_block(struct pt_regs *regs, struct hit *hit, struct process *process, struct thread *thread,
                              struct event *event)
{
    struct pending_call *call = &thread->async_call;
    switch (hit->hook) {
    case CUDAHOOK_ASYNC_ALLOCATE:
        process->async_device = cuda_device(ARGUMENT_2(regs));
        return begin_call(call, hit, ARGUMENT_1(regs), ARGUMENT_3(regs), cuda_device(ARGUMENT_2(regs)));
    case CUDAHOOK_ASYNC_ALLOCATED:
        event->kind = EVENT_BLOCK_ALLOCATE;
        event->block_address = user_word(call->result_address);
        event->block_size = call->size;
        event->block_device = call->device;
        return end_call(call, hit) && event->block_address && event->block_size;
    case CUDAHOOK_ASYNC_FREE:
        event->kind = EVENT_BLOCK_FREE;
        event->block_address = ARGUMENT_1(regs);
        event->block_device = process->async_device ?: ANY_GPU;
        return event->block_address;
    case CUDAHOOK_ASYNC_REFUSAL:
        /* Between windows the request was not seen, and its size is not known. */
        describe_refusal(event, call->sp ? call->size : 0, -1, -1, call->sp ? call->device : process->async_device);
        call->sp = 0;
        return true;
    case CUDAHOOK_PINNED_ALLOCATE:
        return begin_call(&thread->pinned_call, hit, RESULT_ADDRESS(regs), 0, 0);
    case CUDAHOOK_PINNED_ALLOCATED: {
        u64 pointer = thread->pinned_call.result_address, data = user_word(pointer);
        if (!end_call(&thread->pinned_call, hit) || !data)
            return false;
        describe_pinned(hit, event, user_word(pointer + DATA_POINTER_CONTEXT), EVENT_BLOCK_ALLOCATE);
        if (event->block_address == data && event->block_size > 0)
            return true;
        count(COUNT_PINNED_BLOCKS);
        return false;
    }
    default:
        describe_pinned(hit, event, ARGUMENT_1(regs), EVENT_BLOCK_FREE);
        return event->block_address && event->block_size > 0;
    }
}

INLINE void handle_cuda(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct event event = {.process = hit.process};
    struct process *process = processes.lookup(&hit.process);
    struct thread *thread = process ? current_thread(hit.process) : NULL;
    if (!process || !thread)
        return;
    event.time = time_if_metered(process);
    bool is_open = charge_hit(process, hit.process, event.time) || hit.hook == CUDAHOOK_ASYNC_REFUSAL;
    struct pt_regs *regs = &thread->registers;
    read_kernel(regs, sizeof(*regs), ctx);
    /* Segments change seldom, and are followed between windows too. */
    bool is_cache = hit.hook < CUDAHOOK_ASYNC_ALLOCATE;
    if (!is_cache && !is_open) {
        thread->async_call.sp = thread->pinned_call.sp = 0;
        return;
    }
    if (!(is_cache ? decode_cache(regs, &hit, thread, &event) : decode_cuda_block(regs, &hit, process, thread, &event)))
        return;
    thread->loss = is_cache ? COUNT_SEGMENTS : COUNT_ALLOCATIONS;
    send_block_or_other(ctx, process, &event, REREAD(thread->loss));
}

int on_cuda(struct pt_regs *ctx)
{
    handle_cuda(ctx);
    return 0;
}
