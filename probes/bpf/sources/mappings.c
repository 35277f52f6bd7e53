/* Anonymous mappings, where the system call returns. Any other call on the host leaves at the first test. */

#define MAP_ANONYMOUS 0x20
#define FIRST_ERROR (-4095) /* -MAX_ERRNO */

/* A process that maps faster than its account allows has some of its mappings left out. */
INLINE bool can_afford_a_stack(struct meter *meter)
{
    s64 credit = bpf_ktime_get_ns() - meter->credit_from_ns - meter->spent_ns * meter->scale;
    if (credit > (s64)MAX_CREDIT_NS)
        meter->credit_from_ns += credit - MAX_CREDIT_NS;
    if (credit < 0)
        count(COUNT_MAPPINGS);
    return credit >= 0;
}

INLINE void handle_system_call(struct bpf_raw_tracepoint_args *ctx)
{
    u64 regs = ctx->args[0], result = ctx->args[1];
    u32 call = SYSCALL_NUMBER(regs);
    if ((call != SYS_MMAP && call != SYS_MUNMAP && call != SYS_MREMAP) || result >= (u64)FIRST_ERROR)
        return;
    struct event event = {.process = current_process()};
    u32 account = event.process | MAPPINGS_ACCOUNT;
    struct meter *meter = meters.lookup(&account);
    if (!meter)
        return;
    u64 first = SYSCALL_ARGUMENT_1(regs), second = SYSCALL_ARGUMENT_2(regs), third = SYSCALL_ARGUMENT_3(regs);
    event.heap_flags = SYSCALL_ARGUMENT_4(regs);
    event.heap_address = call == SYS_MUNMAP ? first : result;
    event.heap_size = call == SYS_MREMAP ? third : second;
    event.kind = call == SYS_MREMAP ? EVENT_HEAP_REMAP : EVENT_HEAP_MAP;
    if (call == SYS_MREMAP) {
        event.heap_old_address = first;
        event.heap_old_pages = (second + SMALLEST_PAGE - 1) / SMALLEST_PAGE;
    } else if (call == SYS_MUNMAP || !(event.heap_flags & MAP_ANONYMOUS) || !can_afford_a_stack(meter)) {
        /* A mapping that is not followed still ends any that it replaces. */
        event.kind = EVENT_HEAP_UNMAP;
        event.time = bpf_ktime_get_ns();
        if (!send_event(&event))
            count(COUNT_HEAP);
        return;
    }
    send_heap_event(ctx, &event, MAPPINGS_ACCOUNT, SYSCALL);
}

int on_system_call(struct bpf_raw_tracepoint_args *ctx)
{
    handle_system_call(ctx);
    return 0;
}

int syscall_unwind(void *ctx)
{
    run_stage(ctx, STAGE_UNWIND, SYSCALL);
    return 0;
}

int syscall_raw_key(void *ctx)
{
    run_stage(ctx, STAGE_RAW_KEY, SYSCALL);
    return 0;
}

int syscall_codes(void *ctx)
{
    run_stage(ctx, STAGE_CODES, SYSCALL);
    return 0;
}
