/*
 * An event names its stack by a key, and the stack itself is sent when its key is new.
 *
 * The work is split into stages that tail-call each other and themselves, because the verifier's limits
 * on branches and instructions are for each program. Each stage is built once for each family of programs,
 * as uprobes, samples and system calls cannot call each other's.
 */

enum family { UPROBE, SAMPLE, SYSCALL };

BPF_PROG_ARRAY(uprobe_stages, STAGES);
BPF_PROG_ARRAY(sample_stages, STAGES);
BPF_PROG_ARRAY(syscall_stages, STAGES);

/* Sends thread->event with the stack's key, which is 0 if the stack was lost. */
INLINE void finish_event(struct thread *thread, u64 key, const int family)
{
    thread->event.stack = key;
    if (!key)
        count(COUNT_STACKS);
    /* The clock is read before the event takes its place in the ring, so a preemption can only make its time early. */
    u64 now = bpf_ktime_get_ns();
    if (family != SAMPLE && thread->event.time)
        charge_time(thread->process | thread->account, now - thread->event.time);
    thread->account = 0;
    thread->event.time = now;
    if (!send_event(&thread->event))
        count(thread->loss);
}

/* Returns only if the stage is missing, as it is while the collector is being killed. */
INLINE void continue_at(void *ctx, const int stage, struct thread *thread, const int family)
{
    if (family == SAMPLE)
        sample_stages.call(ctx, stage);
    else if (family == SYSCALL)
        syscall_stages.call(ctx, stage);
    else
        uprobe_stages.call(ctx, stage);
    finish_event(thread, 0, family);
}

/* Sends thread->event with the thread's stack, or counts it as `loss`. `native` asks for native frames too. */
INLINE void capture_stack(void *ctx, struct process *process, struct thread *thread, struct pt_regs *regs,
                          int loss, bool native, const int family)
{
    struct stack_record *stack = &thread->stack;
    thread->loss = loss;
    /* If the flag stayed in a register, the verifier would go through the whole walk once for each of its values. */
    REREAD(thread->wants_native) = native;
    stack->cut = stack->borrowed = thread->codes_announced = 0;
    stack->has_ops = process->ops_live && family != SAMPLE;
    stack->chain = current_chain(thread);
    stack->key = mix(mix(mix(SEED_STACK, thread->process), process->epoch), stack->chain);
    stack->key = walk_python(process, thread, STACK_POINTER(regs), stack->key);
    stack->key = mix(stack->key, stack->cut | stack->borrowed << 1);
    note_module(process, thread);
    thread->native.frames = thread->native.unwound = 0;
    if (process->unwinds && REREAD(thread->wants_native)) {
        begin_native(process, thread, regs);
        u64 key = family == SAMPLE ? recall_blocked_stack(thread) : recall_stack(thread);
        if (key)
            return finish_event(thread, key, family);
        continue_at(ctx, STAGE_UNWIND, thread, family);
    } else if (family != SAMPLE && announced.lookup(&stack->key)) {
        finish_event(thread, stack->key, family);
    } else {
        continue_at(ctx, STAGE_CODES, thread, family);
    }
}

INLINE void unwind_stage(void *ctx, struct thread *thread, const int family)
{
    if (!walk_native(thread))
        return continue_at(ctx, STAGE_UNWIND, thread, family);
    thread->stack.key = mix(thread->stack.key, thread->native.unwound);
    if (family != SAMPLE && REREAD(thread->native.unwound) == UNWOUND_WHOLE)
        remember_stack(thread);
    if (REREAD(thread->native.unwound) == UNWOUND_NEEDS_RULE) {
        if (family != SAMPLE)
            return continue_at(ctx, STAGE_RAW_KEY, thread, family);
        /* Samples have no stage for a raw key. A unique key makes sure that the raw stack is sent. */
        thread->stack.key = mix(thread->stack.key, bpf_ktime_get_ns());
    }
    if (family != SAMPLE && announced.lookup(&thread->stack.key))
        return finish_event(thread, thread->stack.key, family);
    continue_at(ctx, STAGE_CODES, thread, family);
}

INLINE void raw_key_stage(void *ctx, struct process *process, struct thread *thread, const int family)
{
    thread->stack.key = mix_raw_stack(process, thread, thread->stack.key);
    if (announced.lookup(&thread->stack.key))
        return finish_event(thread, thread->stack.key, family);
    continue_at(ctx, STAGE_CODES, thread, family);
}

INLINE bool send_stack(struct thread *thread, const int family)
{
    struct native_record *native = &thread->native;
    native->kind = DETAIL_NATIVE;
    native->sampled = family == SAMPLE;
    struct stack_record *stack = &thread->stack;
    stack->kind = DETAIL_STACK;
    stack->process = native->process = thread->process;
    stack->sender = native->sender = thread->key;

    u64 frames = REREAD(native->frames);
    if (frames > MAX_NATIVE_FRAMES ||
        details.ringbuf_output(native, sizeof(*native) + frames * sizeof(struct native_frame), BPF_RB_NO_WAKEUP))
        return false;
    bool raw = REREAD(native->unwound) == UNWOUND_NEEDS_RULE;
    if (raw && !send_raw_stack(thread))
        return false;
    /* Wake the collector for a raw stack, so that the kernel gets the missing rules sooner. */
    u64 flags = raw && family != SAMPLE ? 0 : BPF_RB_NO_WAKEUP;
    frames = REREAD(stack->python_frames);
    return frames <= MAX_PYTHON_FRAMES &&
           !details.ringbuf_output(stack, sizeof(*stack) + frames * sizeof(struct python_frame), flags);
}

INLINE void codes_stage(void *ctx, struct process *process, struct thread *thread, const int family)
{
    if (!announce_codes(process, thread, family == SAMPLE))
        return finish_event(thread, 0, family);
    if (REREAD(thread->codes_announced) < thread->stack.python_frames)
        return continue_at(ctx, STAGE_CODES, thread, family);
    if (!announced.lookup(&thread->stack.key)) {
        anchor_to_cframes(&process->python, thread);
        if (!send_stack(thread, family))
            return finish_event(thread, 0, family);
        mark_announced(thread->stack.key);
    }
    if (family == SAMPLE)
        remember_blocked_stack(thread, thread->stack.key);
    finish_event(thread, thread->stack.key, family);
}

INLINE void run_stage(void *ctx, const int stage, const int family)
{
    struct thread *thread = known_thread(bpf_get_current_pid_tgid() | (family == SAMPLE ? SAMPLER_KEY : 0));
    if (!thread)
        return;
    if (stage == STAGE_UNWIND)
        return unwind_stage(ctx, thread, family);
    struct process *process = processes.lookup(&thread->process);
    if (process && stage == STAGE_RAW_KEY)
        raw_key_stage(ctx, process, thread, family);
    else if (process)
        codes_stage(ctx, process, thread, family);
}

int uprobe_unwind(struct pt_regs *ctx)
{
    run_stage(ctx, STAGE_UNWIND, UPROBE);
    return 0;
}

int uprobe_raw_key(struct pt_regs *ctx)
{
    run_stage(ctx, STAGE_RAW_KEY, UPROBE);
    return 0;
}

int uprobe_codes(struct pt_regs *ctx)
{
    run_stage(ctx, STAGE_CODES, UPROBE);
    return 0;
}
