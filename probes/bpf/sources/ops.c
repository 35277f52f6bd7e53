/* Keeps a stack of each thread's open ops, and sends one event for each op when it ends. */

/* Defined in inputs.c. */
INLINE void read_inputs(struct pt_regs *ctx, struct thread *thread, struct hit *hit, u64 stack);

INLINE void close_op(struct thread *thread, u8 kind, u64 now)
{
    u64 top = thread->op_depth - 1;
    if (top >= MAX_OP_DEPTH)
        return;
    struct open_op *op = &thread->ops[top];
    u64 time = now - op->start;
    struct event event = {
        .kind = kind,
        .time = now,
        .op_start_ns = op->start,
        .op_self_ns = time - op->children_time,
        .stack = op->chain,
        .op_signature = op->signature,
        .process = thread->process,
        .tid = thread->tid,
    };
    if (!send_event(&event))
        count(COUNT_OPS);
    thread->op_depth = top;
    thread->too_deep_sp = 0;
    top--;
    OPAQUE(top);
    if (top < MAX_OP_DEPTH)
        thread->ops[top].children_time += time;
}

/* An exception skips an op's exit. The stack pointer tells which ops are no longer there. */
INLINE void close_ops_at_or_below(struct thread *thread, u64 sp, u8 kind, u64 now)
{
    LOOP (int i = 0; i < MAX_OP_DEPTH; i++) {
        u64 top = REREAD(thread->op_depth) - 1;
        if (top >= MAX_OP_DEPTH || thread->ops[top].sp > sp)
            return;
        close_op(thread, kind, now);
    }
}

/* An OperatorHandle points to an entry that begins with its name, as a std::string. A real name has "::" in it. */
INLINE bool read_op_name(struct chain_record *record, u64 handle)
{
    __builtin_memset(record->name, 0, sizeof(record->name));
    read_user_string(record->name, sizeof(record->name), (void *)user_word(user_word(handle)));
    LOOP (int i = 1; i < 64 && record->name[i] > ' '; i++)
        if (record->name[i] == ':' && record->name[i + 1] == ':')
            return true;
    return false;
}

/* Returns the key of the current chain with `op` added, and sends that chain if it is new. */
INLINE u64 extend_chain(struct pt_regs *ctx, struct thread *thread, u32 op, u64 *boxed_stack)
{
    struct chain_record *record = &thread->chain;
    u64 parent = current_chain(thread);
    if (parent == UNKNOWN_CHAIN)
        return UNKNOWN_CHAIN;
    u64 key = mix(mix(SEED_CHAIN, parent), op);
    if (op == BOXED_OP) {
        /* The compiler drops the unused `this` from some copies of callBoxed. */
        u64 first = ARGUMENT_1(ctx), second = ARGUMENT_2(ctx), third = ARGUMENT_3(ctx);
        OPAQUE(second);
        OPAQUE(third);
        if (read_op_name(record, first))
            *boxed_stack = second;
        else if (read_op_name(record, second))
            *boxed_stack = third;
        else
            return UNKNOWN_CHAIN;
        LOOP (int i = 0; i < sizeof(record->name) / 8; i++)
            key = mix(key, ((u64 *)record->name)[i]);
    }
    if (announced.lookup(&key))
        return key;
    record->kind = DETAIL_CHAIN;
    record->op = op;
    record->key = key;
    record->parent = parent;
    if (details.ringbuf_output(record, sizeof(*record), BPF_RB_NO_WAKEUP))
        return UNKNOWN_CHAIN;
    mark_announced(key);
    return key;
}

INLINE void open_op(struct pt_regs *ctx, struct process *process, struct thread *thread, struct hit *hit, u64 now)
{
    u64 depth = REREAD(thread->op_depth);
    if (depth >= MAX_OP_DEPTH) {
        count(COUNT_DEEP_OPS);
        /* Note where the unrecorded ops begin, so that their exits do not close a recorded one. */
        if (hit->entry_sp > thread->too_deep_sp)
            thread->too_deep_sp = hit->entry_sp;
        return;
    }
    struct open_op *op = &thread->ops[depth];
    op->sp = hit->entry_sp;
    op->start = now;
    op->children_time = op->signature = op->is_node = op->accumulates = 0;
    op->op = hit->argument;
    u64 boxed_stack = 0;
    op->chain = extend_chain(ctx, thread, hit->argument, &boxed_stack);
    if (op->chain == UNKNOWN_CHAIN)
        count(COUNT_OP_NAMES);
    thread->op_depth = depth + 1;
    if (!depth)
        thread->differentiable = 0;
    if (process->sizes_word)
        read_inputs(ctx, thread, hit, boxed_stack);
}

/* The op that called a marking site, by the site's library and the distance from the site to the return address. */
BPF_F_TABLE("hash", u64, u32, marked_ops, 262144, BPF_F_NO_PREALLOC);

/* Handles HOOK_OP_MARK. No exits are probed then, so ops have neither nesting nor end times. */
INLINE void mark_op(struct pt_regs *ctx, struct process *process, struct hit *hit)
{
    u64 key = (u64)hit->argument << 32 | (u32)(RETURN_ADDRESS(ctx, hit->entry_sp) - PROGRAM_COUNTER(ctx));
    u32 *op = marked_ops.lookup(&key);
    if (!op || !process->marks_ops)
        return;
    struct thread *thread = current_thread(hit->process);
    if (!thread)
        return count(COUNT_OPS);
    u64 now = bpf_ktime_get_ns(), no_stack;
    struct open_op marked = {.start = now, .chain = extend_chain(ctx, thread, *op, &no_stack)};
    thread->ops[0] = marked;
    thread->op_depth = 1;
    close_op(thread, EVENT_OP_UNKNOWN, now);
}

INLINE void handle_op(struct pt_regs *ctx)
{
    struct hit hit = decode_hit(ctx);
    struct process *process = processes.lookup(&hit.process);
    if (process && hit.hook == HOOK_OP_MARK)
        return mark_op(ctx, process, &hit);
    if (!process || !process->ops_live)
        return;
    struct thread *thread = current_thread(hit.process);
    if (!thread) {
        if (hit.hook == HOOK_OP_ENTRY)
            count(COUNT_OPS);
        return;
    }
    u64 now = bpf_ktime_get_ns();
    close_ops_at_or_below(thread, hit.entry_sp, hit.hook == HOOK_CATCH ? EVENT_OP_RAISED : EVENT_OP_UNKNOWN, now);
    if (hit.hook == HOOK_OP_ENTRY) {
        open_op(ctx, process, thread, &hit, now);
    } else if (hit.hook == HOOK_NODE_OUTPUT) {
        /* The node has returned, so what is freed from here on was its result. This begins another scope. */
        if (thread->ops[0].is_node)
            thread->ops[0].start = now;
    } else if (hit.hook == HOOK_OP_EXIT && hit.entry_sp > thread->too_deep_sp) {
        /* An op that began before the probes were live has an exit and no entry. */
        u64 top = REREAD(thread->op_depth) - 1;
        if (top < MAX_OP_DEPTH && thread->ops[top].op == hit.argument)
            close_op(thread, EVENT_OP_RETURNED, now);
    }
}

int on_op(struct pt_regs *ctx)
{
    handle_op(ctx);
    return stay_on_the_thread_stack(ctx);
}
